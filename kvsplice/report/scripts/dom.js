// Building elements and formatting figures. Text only ever enters the page as text nodes.

function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return made;
}

function labelled(label, ...content) {
  return element("p", {}, element("span", { class: "label" }, label), element("span", { class: "text" }, content));
}

/** A name that may wrap after each underscore. */
function breakable(name) {
  return name.split(/(?<=_)/).map((part) => [part, element("wbr")]);
}

function cutMark(isCut) {
  return isCut && element("span", { class: "mark" }, " [cut at the token limit]");
}

/** A figure that rounds to zero keeps two significant digits, so that its sign still shows. */
function figure(value) {
  if (value === null || value === undefined) return "";
  if (Number.isInteger(value)) return String(value);
  return Math.abs(value) < 0.005 ? value.toPrecision(2) : value.toFixed(2);
}

const parsedData = new Map();

/** The JSON in the script element `id`, which is parsed when it is first needed. */
function storedData(id) {
  if (!parsedData.has(id)) parsedData.set(id, JSON.parse(document.getElementById(id).textContent));
  return parsedData.get(id);
}
