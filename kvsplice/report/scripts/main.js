// Shows the view that the address names, and looks after definitions, copying, saved figures and print.

const EXPLORERS = { items: ItemExplorer, cases: CaseExplorer };
const explorers = new Map();
const rowView = document.getElementById("row");
const definition = document.getElementById("definition");
const reportTitle = document.title;
let laidOutFor = innerWidth;

async function showAddress() {
  const { path, query } = currentAddress();
  // Read first, since changing the view can scroll the page and so overwrite it.
  const place = history.state;
  const named = document.getElementById(path);
  const target = named?.closest(".view:not(#row)") ? named : fillRowView(path, query);
  const view = target.closest(".view");
  for (const each of document.querySelectorAll(".view")) each.classList.toggle("shown", each === view);
  document.title = `${view.querySelector("h1, h2").textContent.trim()} | ${reportTitle}`;
  const host = view.querySelector(".explorer");
  if (host) {
    if (!explorers.has(host)) explorers.set(host, new EXPLORERS[host.dataset.kind](host));
    await explorers.get(host).show(query);
  }
  if (view.classList.contains("shown")) restorePlace(place, view, target);
}

/** An item's or a case's address is its explorer's, and then its own name. */
function fillRowView(path, query) {
  const split = path.lastIndexOf("/");
  const host = document.getElementById(path.slice(0, split));
  const [explorer, address] = [EXPLORERS[host?.dataset.kind], path.slice(split + 1)];
  const page = explorer?.page(host, address, query);
  const heading = (...text) => element("h2", { tabindex: "-1" }, text);
  const content = page
    ? [
        rowLinks(host, explorer.list(host, query), address, query),
        heading(`${page.title} `, host.closest(".view").querySelector("h2 small").cloneNode(true)),
        page.content,
      ]
    : [heading("This report has no such address"), element("a", { href: "#summary" }, "Go to the summary")];
  rowView.replaceChildren(element("div", {}, content));
  rowView.hidden = false;
  return rowView;
}

function showDefinition(term) {
  definition.replaceChildren(element("b", {}, term.textContent), `: ${term.title}`);
  definition.togglePopover(true);
  term.addEventListener("blur", () => definition.togglePopover(false), { once: true });
}

function prepareForPrint() {
  const within = document.querySelector(".shown:not(#summary)") ?? document;
  const printed = within.querySelectorAll(".explorer[data-kind=items]");
  for (const host of printed) drawOverview(host, true);
  const closed = [...document.querySelectorAll("details:not([open])")];
  for (const details of closed) details.open = true;
  addEventListener("afterprint", () => closed.forEach((details) => (details.open = false)), { once: true });
}

/** As when a phone is turned. */
function layOutAgain() {
  const explorer = explorers.get(document.querySelector(".shown .explorer"));
  explorer?.listing.layOut();
  explorer?.drawPlots?.();
}

// The image is not stored a second time for its link.
for (const anchor of document.querySelectorAll(".save-png")) {
  anchor.href = anchor.closest("figure").querySelector("img").getAttribute("src");
}
history.scrollRestoration = "manual";
addEventListener("click", (event) => {
  const anchor = event.target.closest("a");
  const href = anchor?.getAttribute("href");
  if (anchor?.matches(".term")) {
    event.preventDefault();
    showDefinition(anchor);
  } else if (event.target.matches(".copy")) {
    navigator.clipboard.writeText(event.target.previousElementSibling.textContent).then(() => (event.target.textContent = "Copied"));
  } else if (event.target.matches("figure img")) {
    event.target.classList.toggle("enlarged");
  } else if (href === location.hash) {
    // Following a link to the present address raises no event.
    history.replaceState(null, "");
    showAddress();
  } else if (href?.startsWith("#")) rememberPlace(href);
});
addEventListener("scrollend", () => rememberPlace());
addEventListener("hashchange", showAddress);
addEventListener("resize", () => {
  // A phone's height changes whenever its address bar comes or goes.
  if (innerWidth === laidOutFor || matchMedia("print").matches) return;
  laidOutFor = innerWidth;
  layOutAgain();
});
addEventListener("beforeprint", prepareForPrint);
addEventListener("afterprint", layOutAgain);
showAddress();
