// A list that the broker searches, sorts and pages, so its length costs the browser nothing.
import { t, visible } from "../lib/i18n.js";
import { useApi } from "../lib/polling.js";
import { setQuery, useRoute } from "../lib/router.js";
import { isNarrow } from "../lib/screen.js";
import { useStore } from "../lib/store.js";
import { html, useEffect, useState } from "../lib/ui.js";
import { usePlaces, useVhostNames } from "../lib/user.js";
import { Card, Empty, IconButton, Loaded } from "./basics.js";
import { Select } from "./fields.js";
import { Icon } from "./icon.js";
import { Table } from "./table.js";

const PAGE_SIZE = 50;
const TYPING_MS = 200;

/** Follows `value`, and reports what is typed once the typing pauses. */
export function LazyInput({ value = "", onSettle, ...rest }) {
  const [typed, setTyped] = useState(null);
  useEffect(() => {
    if (typed === null) return;
    const timer = setTimeout(() => {
      onSettle(typed);
      setTyped((latest) => (latest === typed ? null : latest));
    }, TYPING_MS);
    return () => clearTimeout(timer);
  }, [typed]);
  return html`<input value=${typed ?? value} spellcheck=${false} autocomplete="off"
    onInput=${(event) => setTyped(event.target.value)} ...${rest} />`;
}

/** The buttons that turn pages. They keep the focus while the list scrolls to its start. */
export function Pager({ first, last, total, onTurn, hasNext = last < total }) {
  const turning = (step, isPossible) => ({
    "aria-disabled": !isPossible, // A button that is really disabled would lose the focus.
    onClick({ currentTarget }) {
      if (!isPossible) return;
      onTurn(step);
      const list = currentTarget.closest(".card");
      if (list.getBoundingClientRect().top < 0) list.scrollIntoView();
    },
  });
  return html`
    <footer class="pager">
      <span>${t("{first}–{last} of {total}", { first, last, total })}</span>
      <${IconButton} icon="previous" label=${t("Previous page")} ...${turning(-1, first > 1)} />
      <${IconButton} icon="next" label=${t("Next page")} ...${turning(1, hasNext)} />
    </footer>`;
}

/** Chooses the order on a narrow screen, which does not show every column's heading. */
function SortMenu({ columns, order: { sort = "", isReversed }, onSort }) {
  const sortable = columns.filter((column) => column?.sort);
  const options = [["", t("Sort by…")], ...sortable.map((column) => [column.sort, column.title])];
  const choose = (field) => onSort(field, sortable.find((each) => each.sort === field)?.isFigure);
  return html`
    <div class="actions">
      <${Select} aria-label=${t("Sort by")} value=${sort} options=${options} onChange=${choose} />
      <${IconButton} icon=${isReversed ? "descending" : "ascending"} label=${t("Reverse the order")}
        aria-pressed=${isReversed} onClick=${() => onSort(sort, !isReversed)} />
    </div>`;
}

function VhostFilter({ names, value = "" }) {
  return html`
    <select aria-label=${t("Virtual host")} value=${value}
      onChange=${(event) => setQuery({ vhost: event.target.value, page: "" })}>
      <option value="">${t("All virtual hosts")}</option>
      ${[...new Set([...names, value].filter(Boolean))].map(
        (name) => html`
        <option value=${name}>${visible(name)}</option>`,
      )}
    </select>`;
}

/**
 * `source` is the API's path, or a function from the chosen virtual host to it. The state is in
 * the address, under names that start with `prefix`, which tells the lists of one page apart.
 * `absent` is for a list that only a plugin provides, and `showsAllHosts` for one of clients.
 */
export function List({
  source,
  query,
  columns,
  empty,
  absent,
  filters,
  title,
  actions,
  showsAllHosts,
  prefix = "",
}) {
  const state = useRoute().query;
  const [search, sort, reverse, pageText] = ["search", "sort", "reverse", "page"].map(
    (name) => state[prefix + name],
  );
  const set = (changes) =>
    setQuery(Object.fromEntries(Object.entries(changes).map(([k, v]) => [prefix + k, v])));
  const page = Math.max(parseInt(pageText) || 1, 1);
  const isScoped = typeof source === "function";
  const answer = useApi(isScoped ? source(state.vhost) : source, {
    ...query,
    search,
    sort,
    page,
    sort_reverse: Boolean(reverse),
    page_size: PAGE_SIZE,
  });
  const isBeyondTheEnd = answer.error?.code === "page_out_of_range";
  useEffect(() => {
    if (isBeyondTheEnd) set({ page: "" });
  }, [isBeyondTheEnd]);
  const { nodes } = usePlaces();
  const vhosts = useVhostNames({ all: showsAllHosts }) ?? [];
  const hasManyVhosts = vhosts.length > 1;
  const shown = columns
    .filter((each) => !each?.isVhost || (hasManyVhosts && !state.vhost))
    .filter((each) => !each?.isNode || nodes.length > 1);
  const sorting = {
    order: { sort, isReversed: Boolean(reverse) },
    onSort: (field, isReversed) => set({ sort: field, reverse: isReversed, page: "" }),
  };
  const hasSortMenu = useStore(isNarrow) && answer.data?.total_count > 1;

  function content({ items, filtered_count: total, page: number }) {
    if (!items.length && search) {
      return html`<${Empty} icon="search" title=${t("Nothing matches “{search}”", { search })} />`;
    }
    if (!items.length) return empty;
    const first = (number - 1) * PAGE_SIZE + 1;
    return html`
      <${Table} columns=${shown} rows=${items} isStale=${answer.isStale} ...${sorting} />
      ${
        (!title || total > PAGE_SIZE) &&
        html`
        <${Pager} first=${first} last=${first + items.length - 1} total=${total}
          onTurn=${(step) => set({ page: number + step })} />`
      }`;
  }

  if (absent && answer.error?.status === 404 && !state.vhost) return absent;
  return html`
    <${Card} isFlush title=${title} actions=${actions}>
      ${
        (!title || search || hasSortMenu || answer.data?.total_count > 10) &&
        html`
        <div class="toolbar">
          <label class="search">
            <${Icon} name="search" />
            <${LazyInput} type="search" aria-label=${t("Search")} placeholder=${t("Search")}
              value=${search} onSettle=${(text) => set({ search: text, page: "" })} />
            <kbd aria-hidden="true">/</kbd>
          </label>
          ${
            isScoped &&
            (hasManyVhosts || state.vhost) &&
            html`
            <${VhostFilter} names=${vhosts} value=${state.vhost} />`
          }
          ${filters}
          ${hasSortMenu && html`<${SortMenu} columns=${shown} ...${sorting} />`}
        </div>`
      }
      <${Loaded} answer=${isBeyondTheEnd ? {} : answer}>${content}<//>
    <//>`;
}
