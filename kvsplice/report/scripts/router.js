// The address after "#" is the page's whole state: a path of escaped parts, and a query.

/** Escapes as markup.py does, whichever characters a browser or a mail program has unescaped. */
function canonicalPart(part) {
  try {
    const escaped = encodeURIComponent(decodeURIComponent(part));
    return escaped.replace(/[!'()*]/g, (mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`);
  } catch {
    return part;
  }
}

function currentAddress() {
  const [path, ...query] = location.hash.slice(1).split("?");
  return {
    path: path.split("/").map(canonicalPart).join("/") || "summary",
    query: Object.fromEntries(new URLSearchParams(query.join("?"))),
  };
}

function link(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#${path}${search && `?${search}`}`;
}

/** Changes the address without moving the page. With `replace`, Back skips the address that was left. */
function recordAddress(path, query, replace = false) {
  if (link(path, query) === location.hash) return;
  rememberPlace();
  history[replace ? "replaceState" : "pushState"]({ scroll: scrollY }, "", link(path, query));
}

/** Keeps the scroll position and the link being followed, for Back and reload. */
function rememberPlace(followed = history.state?.followed) {
  history.replaceState({ scroll: scrollY, followed }, "");
}

/** Returns to the remembered `place`, or else goes to `target`. */
function restorePlace(place, view, target) {
  const links = [...view.querySelectorAll("a[href]:not([tabindex='-1'])")];
  const followed = links.find((anchor) => anchor.getAttribute("href") === place?.followed);
  (followed ?? (target === view ? view.querySelector("h1, h2") : target)).focus({ preventScroll: true });
  if (place) scrollTo(0, place.scroll);
  else if (target === view) scrollTo(0, 0);
  else target.scrollIntoView();
}
