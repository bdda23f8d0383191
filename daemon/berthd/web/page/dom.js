// Builds elements. Strings only ever become text nodes, so no name or message can become markup.

/** `spec` is a tag with classes, such as "span.pill.bad". A plain object after it holds attributes. */
export function el(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of shown(rest)) element.append(child);
  return element;
}

function shown(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "").flatMap(asNodes);
}

/** berthd's messages put keys and commands between backticks, as a terminal shows them. */
function asNodes(child) {
  if (child instanceof Node) return child;
  const pieces = String(child).split(/`([^`]+)`/).map((piece, index) => {
    const code = index % 2 === 1 && document.createElement("code");
    if (code) code.append(asText(piece));
    return code || (piece && asText(piece));
  });
  return pieces.filter(Boolean);
}

/** Control characters are written out, since some would reverse or hide the text around them. */
function asText(text) {
  const escaped = (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`;
  return new Text(text.replace(/[\p{Cc}\p{Cf}]/gu, escaped));
}

/**
 * Makes `parent` show `children`, touching only what differs, so that focus, selection and scrolling survive.
 * A child with a `data-key` stays the same element when others are added before it.
 */
export function show(parent, ...children) {
  const wanted = shown(children);
  const keyOf = (node) => node.dataset?.key;
  const keys = new Set(wanted.map(keyOf));
  for (const node of [...parent.childNodes]) if (keyOf(node) && !keys.has(keyOf(node))) node.remove();
  const keyed = new Map([...parent.childNodes].filter(keyOf).map((node) => [keyOf(node), node]));
  wanted.forEach((fresh, index) => {
    const here = parent.childNodes[index] ?? null;
    const old = keyOf(fresh) ? keyed.get(keyOf(fresh)) : here && !keyOf(here) && here;
    keyed.delete(keyOf(fresh));
    if (old !== here || !old) parent.insertBefore(old || fresh, here);
    if (old) morph(old, fresh);
  });
  for (const node of [...parent.childNodes].slice(wanted.length)) node.remove();
}

function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old instanceof Text) return old.replaceWith(fresh);
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    // The content security policy allows styles through the object model only.
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  show(old, [...fresh.childNodes]);
}
