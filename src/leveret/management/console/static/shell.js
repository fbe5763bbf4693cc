// What surrounds every page: navigation, the user's choices, and warnings about the broker.
import { logOut, unreachableSince } from "./lib/api.js";
import { t, visible } from "./lib/i18n.js";
import { isPaused, useApi } from "./lib/polling.js";
import { restorePosition } from "./lib/position.js";
import { href, setQuery, useRoute } from "./lib/router.js";
import { isMenuFolded } from "./lib/screen.js";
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
import { useSession, useUser, useVhostNames } from "./lib/user.js";
import { Failure, Forbidden, IconButton, Loaded, Page } from "./parts/basics.js";
import { closeDialog, Overlays } from "./parts/dialog.js";
import { FindBox } from "./parts/find-box.js";
import { Icon } from "./parts/icon.js";
import { Preferences } from "./parts/preferences.js";
import { announce } from "./parts/toast.js";
import { Warnings } from "./parts/warnings.js";
import { SECTIONS } from "./sections.js";

const Brand = () =>
  html`<a class="brand" href="#/"><img src="static/icon.svg" alt="" />Leveret</a>`;

/** Returns a function that says whether a section can show a virtual host, once that is known. */
function useHostCheck() {
  const [entered, all] = [useVhostNames(), useVhostNames({ all: true })];
  return (section, vhost) => (section.showsAllHosts ? all : entered)?.includes(vhost);
}

function Navigation() {
  const user = useUser();
  const { segments, query } = useRoute();
  const canShow = useHostCheck();
  const chosen = useRef();
  // The chosen virtual host follows from list to list.
  if (segments.length === 1 && findSection(segments[0])?.isScoped) chosen.current = query.vhost;
  const scopeOf = (section) =>
    section.isScoped && canShow(section, chosen.current) !== false ? chosen.current : "";
  const link = (section) => html`
    <a href=${href([section.name], { vhost: scopeOf(section) })}
      aria-current=${section.name === segments[0] && "page"}>
      <${Icon} name=${section.name || "overview"} />${section.title}</a>`;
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

/** Switches a list to all virtual hosts if its own has been deleted, or closed to the user. */
function useExistingHost(section, areHostsFresh) {
  const { vhost } = useRoute().query;
  const canShow = useHostCheck();
  const isGone = areHostsFresh && vhost && section?.isScoped && canShow(section, vhost) === false;
  useEffect(() => {
    if (!isGone) return;
    announce(
      t("The virtual host “{vhost}” does not exist, or you may not enter it.", { vhost }),
      "warning",
    );
    setQuery({ vhost: "", page: "", exchange: "", queue: "", from: "" });
  }, [isGone]);
}

function Content({ segments: [name, ...rest], areHostsFresh }) {
  const user = useUser();
  const [fault] = useErrorBoundary((error) => console.error(error));
  const section = findSection(name);
  useExistingHost(section, areHostsFresh);
  if (fault) return html`<${Failure} error=${fault} />`;
  if (!section)
    return html`<${Page} title=${t("Not found")}><${Failure} error=${{ status: 404 }} /><//>`;
  if (section.needs && !section.needs(user)) {
    return html`
      <${Page} title=${section.title}>
        <${Forbidden}>${t("Your user lacks the tag that this page needs.")}<//>
      <//>`;
  }
  return section.view(...rest);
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

/** The state of the menu on a narrow screen. While it covers the page, the page is inert. */
function useMenu(main, entry) {
  const [isWanted, setOpen] = useState(false);
  const isOpen = useStore(isMenuFolded) && isWanted;
  useLayoutEffect(() => setOpen(false), [entry, isMenuFolded.value]);
  useLayoutEffect(() => {
    main.current.inert = isOpen;
  }, [isOpen]);
  function enter() {
    setOpen(false);
    main.current.inert = false;
    main.current.focus({ preventScroll: true });
  }
  const props = {
    onClick: (event) => isOpen && event.target.closest("a") && enter(),
    onKeyDown(event) {
      if (!isOpen || event.key !== "Escape") return;
      setOpen(false);
      event.currentTarget.querySelector("[aria-expanded]").focus();
    },
  };
  return { isOpen, toggle: () => setOpen(!isOpen), enter, props };
}

export function Shell() {
  const { segments, query, entry } = useRoute();
  const { areHostsFresh, ...session } = useSession(query.vhost && `${entry} ${query.vhost}`);
  const user = session.data;
  const main = useRef();
  const menu = useMenu(main, entry);
  // The tabs of one object share a page.
  const place = href(segments.slice(0, 3));
  const cluster = useApi("cluster-name", {}, { every: 0 }).data?.name;

  useLayoutEffect(() => {
    addEventListener("keydown", focusSearch);
    return () => {
      removeEventListener("keydown", focusSearch);
      closeDialog();
    };
  }, []);
  const earlierPlace = useRef(place);
  useLayoutEffect(() => {
    const hasMoved = earlierPlace.current !== place;
    earlierPlace.current = place;
    if (hasMoved) menu.enter();
    if (!restorePosition() && hasMoved) scrollTo(0, 0);
  }, [entry, place]);

  return html`
    <button type="button" class="skip" hidden=${menu.isOpen} onClick=${() => main.current.focus()}>
      ${t("Skip to content")}
    </button>
    <aside class=${classes("sidebar", menu.isOpen && "open")} ...${menu.props}>
      <header>
        <${Brand} />
        <${LiveSwitch} />
        <${IconButton} icon=${menu.isOpen ? "close" : "menu"} label=${t("Menu")}
          aria-expanded=${menu.isOpen} onClick=${menu.toggle} />
      </header>
      <${FindBox} />
      <${Navigation} />
      <footer>
        <div class="user">
          <div><b title=${user?.name}>${user && visible(user.name)}</b><small title=${cluster}>${cluster}</small></div>
          <${IconButton} icon="leave" label=${t("Log out")} onClick=${logOut} />
        </div>
        <${Preferences} />
      </footer>
    </aside>
    <main ref=${main} tabindex="-1">
      <${Warnings} />
      <${Loaded} answer=${session}>
        ${() => html`<${Content} key=${place} segments=${segments} areHostsFresh=${areHostsFresh} />`}
      <//>
    </main>
    <${Overlays} />`;
}
