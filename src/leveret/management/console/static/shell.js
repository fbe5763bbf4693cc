// What surrounds every page: navigation, the user's choices, and warnings about the broker.
import { logOut, unreachableSince } from "./lib/api.js";
import { clock } from "./lib/format.js";
import { t } from "./lib/i18n.js";
import { isPaused, useApi } from "./lib/polling.js";
import { href, useRoute } from "./lib/router.js";
import { useStore } from "./lib/store.js";
import {
  classes,
  html,
  useEffect,
  useErrorBoundary,
  useLayoutEffect,
  useRef,
  useState,
} from "./lib/ui.js";
import { identity, useUser } from "./lib/user.js";
import { Empty, Failure, IconButton, Loaded, Notice, Page } from "./parts/basics.js";
import { closeDialog, Overlays } from "./parts/dialog.js";
import { Icon } from "./parts/icon.js";
import { Preferences } from "./parts/preferences.js";
import { SECTIONS } from "./sections.js";

const Brand = () =>
  html`<a class="brand" href="#/"><img src="static/icon.svg" alt="" />Leveret</a>`;

function Navigation() {
  const user = useUser();
  const { segments, query } = useRoute();
  const vhost = useRef();
  // The chosen virtual host follows from list to list.
  if (segments.length === 1 && findSection(segments[0])?.isScoped) vhost.current = query.vhost;
  const link = ({ name, title, isScoped }) => html`
    <a href=${href([name], isScoped && { vhost: vhost.current })}
      aria-current=${name === segments[0] && "page"}><${Icon} name=${name || "overview"} />${title}</a>`;
  return html`
    <nav aria-label=${t("Main")}>
      ${SECTIONS.map(
        ([title, sections]) => html`
        ${title && html`<p>${title}</p>`}
        ${sections.filter(({ needs }) => !needs || needs(user)).map(link)}`,
      )}
    </nav>`;
}

const findSection = (name) =>
  SECTIONS.flatMap(([, sections]) => sections).find((section) => section.name === name);

function Content({ segments: [name, ...rest] }) {
  const user = useUser();
  const [fault] = useErrorBoundary((error) => console.error(error));
  const section = findSection(name);
  if (fault) return html`<${Failure} error=${fault} />`;
  if (!section)
    return html`<${Page} title=${t("Not found")}><${Failure} error=${{ status: 404 }} /><//>`;
  if (section.needs && !section.needs(user)) {
    return html`
      <${Page} title=${section.title}>
        <${Empty} icon="permissions" title=${t("You may not see this")}>
          ${t("Your user lacks the tag that this page needs.")}<//>
      <//>`;
  }
  return section.view(...rest);
}

function Warnings() {
  const since = useStore(unreachableSince);
  const { error } = useApi("health/checks/alarms", {}, { every: 5000 });
  if (since) {
    return html`<${Notice} tone="error">
      ${t(
        "The broker has not answered since {time}. What you see may be out of date. Trying again…",
        { time: clock(since) },
      )}<//>`;
  }
  return (
    error?.status === 503 &&
    html`
    <${Notice} tone="error">
      ${
        /disk/.test(error.message)
          ? t("Disk alarm: publishers are blocked until there is more free space. Consumers go on.")
          : t("Memory alarm: publishers are blocked until memory is freed. Consumers go on.")
      }
    <//>`
  );
}

function LiveSwitch() {
  const paused = useStore(isPaused);
  const isAway = useStore(unreachableSince) !== null;
  return html`
    <button type="button" class=${classes("live", paused && "paused", isAway && "away")}
      title=${paused ? t("Resume updates") : t("Pause updates")} onClick=${() => isPaused.set(!paused)}>
      ${isAway ? t("Offline") : paused ? t("Paused") : t("Live")}
    </button>`;
}

function focusSearch(event) {
  if (event.key !== "/" || event.target.closest("input, select, textarea, dialog")) return;
  const search = document.querySelector("main input[type=search]");
  if (search) event.preventDefault();
  search?.focus();
}

export function Shell() {
  const whoami = useApi("whoami", {}, { every: 10_000 });
  const user = useStore(identity);
  const { segments } = useRoute();
  const [isMenuOpen, setMenuOpen] = useState(false);
  const main = useRef();
  // The tabs of one object share a page.
  const place = href(segments.slice(0, 3));
  const cluster = useApi("cluster-name", {}, { every: 0 }).data?.name;

  useLayoutEffect(() => identity.set(whoami.data ?? identity.value), [whoami.data]);
  useLayoutEffect(() => {
    addEventListener("keydown", focusSearch);
    return () => {
      removeEventListener("keydown", focusSearch);
      identity.set(null);
      closeDialog();
    };
  }, []);
  const earlierPlace = useRef(place);
  useLayoutEffect(() => {
    if (earlierPlace.current === place) return;
    earlierPlace.current = place;
    scrollTo(0, 0);
    main.current.focus({ preventScroll: true });
  }, [place]);
  useEffect(() => setMenuOpen(false), [segments]);

  return html`
    <button type="button" class="skip" onClick=${() => main.current.focus()}>
      ${t("Skip to content")}
    </button>
    <aside class=${classes("sidebar", isMenuOpen && "open")}>
      <header>
        <${Brand} />
        <${LiveSwitch} />
        <${IconButton} icon=${isMenuOpen ? "close" : "menu"} label=${t("Menu")}
          aria-expanded=${isMenuOpen} onClick=${() => setMenuOpen(!isMenuOpen)} />
      </header>
      <${Navigation} />
      <footer>
        <div class="user">
          <div><b title=${user?.name}>${user?.name}</b><small title=${cluster}>${cluster}</small></div>
          <${IconButton} icon="leave" label=${t("Log out")} onClick=${logOut} />
        </div>
        <${Preferences} />
      </footer>
    </aside>
    <main ref=${main} tabindex="-1">
      <div class="warnings"><${Warnings} /></div>
      <${Loaded} answer=${{ data: user ?? undefined, error: whoami.error }}>
        ${() => html`<${Content} key=${place} segments=${segments} />`}
      <//>
    </main>
    <${Overlays} />`;
}
