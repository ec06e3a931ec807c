// The token, the choice of model, and the live view of the server.
import { brief, byId, element, say } from "./dom.js";
import { Trial } from "./trial.js";

const POLL_MS = 500;
const PATIENCE_MS = 2500;
const SVG = "http://www.w3.org/2000/svg";

let token = ""; // in memory alone: never in a URL, and never stored
let shown = null; // the model on display: its name, its server's instance, and each actor's label
let earlier = null; // the last status
let heard = null; // when it came
const trial = new Trial(() => token);

class NeedsToken extends Error {}
class Refused extends Error {}

async function get(path) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json();
  if (response.status === 401) throw new NeedsToken(token ? body.error : "");
  if (!response.ok) throw body.error ? new Refused(body.error) : new Error(response.statusText);
  return body;
}

async function showModel(name, instance) {
  const model = await get(`status/${encodeURIComponent(name)}`);
  const drawing = new DOMParser().parseFromString(model.svg, "image/svg+xml").documentElement;
  const labels = new Map();
  for (const [actor, [x, y]] of Object.entries(model.places)) {
    const label = document.createElementNS(SVG, "text");
    label.setAttribute("x", x);
    label.setAttribute("y", y);
    labels.set(actor, drawing.appendChild(label));
  }
  byId("graph").replaceChildren(drawing);
  byId("main").hidden = false;
  // A wide drawing may have nothing in its top left corner, so start at the topmost node.
  const [[middle] = [0]] = Object.values(model.places).sort((a, b) => a[1] - b[1]);
  byId("graph").scrollTo(middle - byId("graph").clientWidth / 2, 0);
  const isRestart = shown && shown.instance !== instance;
  trial.offer({ name, ...model }, isRestart ? "The server has restarted, so settings and results were cleared." : "");
  shown = { name, instance, labels };
  earlier = null;
}

function showCounts(status) {
  const nodes = status.nodes[shown.name] ?? {};
  for (const [actor, label] of shown.labels) {
    const now = nodes[actor];
    if (!now) continue;
    const before = earlier?.nodes[shown.name]?.[actor] ?? now;
    const rate = Math.max(0, (now.firings - before.firings) / (status.time - earlier?.time) || 0);
    const shortRate = rate < 1000 ? brief(rate) : `${brief(rate / 1000)}k`;
    label.textContent = `${shortRate}/s, ${now.queued} queued`;
    const states = [rate > 0 && "busy", now.errors > before.errors && "failing"];
    label.setAttribute("class", ["counts", ...states.filter(Boolean)].join(" "));
  }
}

function showStreams(status) {
  const rows = status.streams.map((each) => {
    const words = [each.stream, each.model, each.protocol];
    const numbers = [`${each.seconds.toFixed(0)} s`, each.accepted, each.queued];
    return element(
      "tr",
      {},
      ...words.map((word) => element("td", {}, word)),
      ...numbers.map((number) => element("td", { className: "number" }, String(number))),
    );
  });
  byId("streams").replaceChildren(...rows);
  const unlisted = status.open - rows.length;
  byId("unlisted").textContent = unlisted ? `And ${unlisted} older.` : rows.length ? "" : "None.";
}

/** While the server does not answer, its last figures are greyed. */
function markStale(isStale) {
  document.body.classList.toggle("stale", isStale);
  byId("model").disabled = isStale;
  if (isStale) earlier = null;
}

async function refresh() {
  const status = await get("status");
  const chooser = byId("model");
  const names = Object.keys(status.nodes);
  if (!names.length) throw new Refused("the application has not started");
  if (names.join() !== [...chooser.options].map((option) => option.value).join()) {
    chooser.replaceChildren(...names.map((name) => new Option(name, name, false, name === shown?.name)));
  }
  if (shown?.name !== chooser.value || shown.instance !== status.instance) {
    await showModel(chooser.value, status.instance);
  }
  byId("main").hidden = byId("chooser").hidden = false;
  showCounts(status);
  showStreams(status);
  const state = status.ready ? "Ready" : "Shutting down";
  say("health", `${state}, with ${status.open} of ${status.limit} streams open`, !status.ready);
  markStale(false);
  [earlier, heard] = [status, new Date()];
}

function askForToken(problem) {
  byId("main").hidden = byId("chooser").hidden = true;
  byId("login").hidden = false;
  byId("login-error").textContent = problem;
  byId("token").focus();
  say("health", "");
}

async function poll() {
  try {
    if (!document.hidden || !shown) await refresh();
  } catch (error) {
    if (error instanceof NeedsToken) return askForToken(error.message);
    const silence = `No answer from the server${heard ? ` since ${heard.toLocaleTimeString()}` : ""}`;
    const cause = error instanceof Refused ? `Refused: ${error.message}` : `${silence}; check that it is running`;
    say("health", cause, true);
    markStale(true);
  }
  setTimeout(poll, POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token = byId("token").value.trim();
  byId("token").value = "";
  if (!/^[!-~]+$/.test(token)) return askForToken("a token is ASCII text with no spaces");
  byId("login").hidden = true;
  poll();
});

poll();
