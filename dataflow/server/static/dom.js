export const byId = (id) => document.getElementById(id);

/** Children that are strings become text, never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Write a line of status, which is red if it tells of a problem. */
export function say(id, text, isBad = false) {
  Object.assign(byId(id), { textContent: text, className: isBad ? "error" : "" });
}

export const brief = (number) => String(Number(number.toPrecision(3)));
export const inSeconds = (number) => `${number.toFixed(2)} s`;
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
