// Shows /api/v1/runs. It formats and draws; every figure is the daemon's.
// Text only ever enters the page as text nodes, never as markup.

const REFRESH_MS = 2000;
const COPYING_MS = 7000; // for which a selection holds the page still
const RANKS = 4;
const [SPAN_SECONDS, STEP_SECONDS] = [600, 5];
const UNKNOWN = "–";
const STATES = document.body.dataset.states.split(" "); // worst first
const COLOURED = new Set("data forward backward optimizer communication gc compile rest kernels waiting bubble".split(" "));
const NAMED_COLOURS = 4;

// As the terminal does: what a browser would hide or act on is spelt out.
const printable = (text) =>
  String(text).replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  const shown = children.flat().filter((child) => child !== null && child !== false);
  made.append(...shown.map((child) => (child instanceof Node ? child : printable(child))));
  return made;
}

function vector(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

const known = (format) => (value) => (value === null || value === undefined ? UNKNOWN : format(value));
const percent = known((ratio) => `${(100 * ratio).toFixed(1)}%`);
const wholePercent = known((ratio) => `${Math.round(100 * ratio)}%`);
const whole = known((count) => count.toLocaleString("en-US"));
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const short = known((count) => compact.format(count));
const shortPercent = (ratio) => `${compact.format(100 * ratio)}%`;
const unit = (name, size = 1) => known((amount) => `${Math.round(amount / size)} ${name}`);
const duration = known((seconds) => {
  const units = [["days", 86400], ["h", 3600], ["min", 60], ["s", 1]];
  const [name, size] = units.find(([, size]) => seconds >= (size > 1 ? 2 * size : 1)) ?? ["ms", 0.001];
  return `${Number((seconds / size).toPrecision(3)).toLocaleString("en-US")} ${name}`;
});

function headlines(run) {
  // A run that has ended has no live rates, and keeps those of all its time.
  const hasEnded = run.local_devices === 0;
  const [rates, suffix] = hasEnded ? [run.overall, ", overall"] : [run, ""];
  const figures = [
    [`MFU${suffix}`, percent(rates.mfu_ratio)],
    ...(run.update_mfu_ratio === null ? [] : [["MFU of updates", percent(run.update_mfu_ratio)]]),
    [`Tokens/s${suffix}`, short(rates.tokens_per_second)],
    ["Step time", duration(rates.step_seconds)],
    ["ETA", duration(run.eta_seconds)],
    ["Goodput", percent(run.goodput_ratio)],
  ];
  const pairs = figures.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value)));
  return element("dl", "", pairs);
}

// The user's own phases take a few colours in turn. Their names never enter a style.
function colourOf(name, run) {
  if (COLOURED.has(name)) return name;
  const named = Object.keys(run.phase_ratio).filter((each) => !COLOURED.has(each));
  return `named-${named.indexOf(name) % NAMED_COLOURS}`;
}

function split(title, shares, colour) {
  if (!shares) return null;
  const parts = Object.entries(shares).filter(([, share]) => share >= 0.0005);
  const coloured = (tag, use, grow) => {
    const made = element(tag);
    made.style.background = `var(--${colour(use)})`;
    made.style.flexGrow = grow;
    return made;
  };
  const bar = element("div", "bar", parts.map(([use, share]) => coloured("div", use, share)));
  const legend = parts.map(([use, share]) => element("li", "", coloured("i", use, 0), `${use} ${percent(share)}`));
  return [bar, element("ul", "legend", element("li", "soft", title), legend)];
}

function roundAbove(value) {
  const size = 10 ** Math.floor(Math.log10(value));
  return size * [1.5, 2, 3, 4, 5, 6, 8, 10, 15].find((factor) => factor * size >= 1.1 * value);
}

function chart(title, points, key, format, colour, now) {
  const values = points.map((point) => point[key]).filter((value) => value !== null);
  if (!values.length) return null;
  const top = roundAbove(Math.max(...values) || 1);
  const span = Math.min(Math.max(60 * Math.ceil((now - points[0].time) / 60), 60), SPAN_SECONDS);
  const stretches = [];
  let previous = null;
  for (const point of points.filter((each) => each[key] !== null)) {
    if (previous === null || point.time - previous > 3 * STEP_SECONDS) stretches.push([]);
    stretches.at(-1).push([100 - (100 * (now - point.time)) / span, 100 - (100 * point[key]) / top]);
    previous = point.time;
  }
  const picture = vector("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  picture.setAttribute("aria-label", `${title} over the last ${span / 60} minutes`);
  picture.style.color = `var(--${colour})`;
  for (const stretch of stretches) {
    const line = `M${stretch[0]} L${stretch.join(" L")}`;
    const area = `${line} V100 H${stretch[0][0]} Z`;
    picture.append(vector("path", { class: "area", d: area }), vector("path", { class: "line", d: line }));
  }
  const ends = (tag, className, ...texts) => element(tag, className, texts.map((text) => element("span", "", text)));
  const caption = ends("figcaption", "", title, `0 to ${format(top)}`);
  return element("figure", "", caption, picture, ends("div", "axis soft", `${span / 60} min ago`, "now"));
}

// A column is its title, its classes, and a function from a row to its cell.
function table(columns, rows) {
  const head = element("tr", "", columns.map(([title, classes]) => element("th", classes, title)));
  const body = rows.map((row) =>
    element("tr", "", columns.map(([, classes, cell]) => element("td", classes, cell(row)))),
  );
  return element("div", "scroll", element("table", "", element("thead", "", head), element("tbody", "", body)));
}

function ranks(run) {
  if (run.local_ranks < 2) return null;
  const kinds = (rank) => rank.findings.join(", ").replaceAll("_", " ");
  const columns = [
    ["Rank", "", (rank) => rank.rank],
    ["Host", "wide", (rank) => rank.host],
    ["State", "", (rank) => element("span", rank.state, rank.state)],
    ["Step", "number wide", (rank) => whole(rank.step)],
    ["Time/FLOP", "number", (rank) => wholePercent(rank.seconds_per_flop_to_median_ratio)],
    ["Data wait", "number", (rank) => wholePercent(rank.recent.data_ratio)],
    ["Communication", "number wide", (rank) => wholePercent(rank.phase_ratio?.communication)],
    ["Trouble", "", (rank) => element("span", "severity-1", kinds(rank))],
  ];
  const more = `The worst ${run.ranks.length} of ${whole(run.local_ranks)} ranks`;
  return [table(columns, run.ranks), run.ranks.length < run.local_ranks && element("p", "more soft", more)];
}

// The groups that the reader has opened or closed. The page is drawn anew at each refresh.
const toggled = new Map();

function group(name, { title, threads }, isOpen) {
  const stacks = threads.map(({ thread, frames, omitted, omitted_at: at }) => {
    const lines = frames.map(({ file, line, function: inside, library }) =>
      element("li", library ? "soft" : "", `${file}:${line} in ${inside}`),
    );
    if (omitted) lines.splice(at, 0, element("li", "soft", `… ${whole(omitted)} more frames`));
    return element("ol", "stack", threads.length > 1 && element("li", "thread", `thread ${thread}`), lines);
  });
  const [summary, key] = [element("summary", "", title), JSON.stringify([name, title])];
  const made = element("details", "", summary, stacks);
  made.open = toggled.get(key) ?? isOpen;
  summary.addEventListener("click", () => toggled.set(key, !made.open));
  return made;
}

// `told` are the messages that the card shows already.
function evidenceOf(name, evidence, told) {
  if (!evidence) return null;
  const when = new Date(1000 * evidence.time).toLocaleString();
  const isTold = told.some((each) => each.includes(evidence.message) || evidence.message.includes(each));
  const what = { hang: ["the hang", "an earlier stall"], crash: ["the crash", "an earlier crash"] }[evidence.kind];
  const groups = [...evidence.failures, ...evidence.stacks];
  return element(
    "div",
    "evidence",
    element("h3", "", `Evidence of ${what[Number(evidence.earlier)]}, ${when}`),
    !isTold && element("p", "finding", evidence.message),
    groups.map((each, n) => group(name, each, n === 0 && !evidence.earlier)),
    evidence.omitted_ranks > 0 && element("p", "why", `${whole(evidence.omitted_ranks)} more ranks have other stacks.`),
  );
}

function expiredCard([name, evidence]) {
  const title = element("div", "title", element("h2", "", name), element("span", "badge exited", "expired"));
  return element("section", "", title, evidenceOf(name, evidence, []));
}

function runCard(run, points, now) {
  const isPart = run.coverage_ratio > 0 && run.coverage_ratio < 1;
  const facts = [
    run.step !== null && `step ${whole(run.step)}`,
    `${whole(run.world_devices)} × ${run.device}`,
    isPart && `scaled from the ${whole(run.local_devices)} that this daemon hears`,
  ];
  const title = [
    element("h2", "", run.run),
    element("span", `badge ${run.state}`, run.state),
    element("span", "soft", facts.filter(Boolean).join(" · ")),
  ];
  const messages = run.findings.map((finding) => finding.message);
  const told = run.stall ? [...messages, run.stall.message] : messages;
  const stall = run.stall && messages.reduce((text, message) => text.replace(message, ""), run.stall.message);
  const why = (run.local_devices ? run : run.overall).absent.mfu_ratio;
  const isUncompared = ![undefined, why, ...messages].includes(run.absent.compared_ranks);
  const charts = [
    chart("MFU", points, "mfu_ratio", shortPercent, "model", now),
    chart("Tokens/s", points, "tokens_per_second", short, "checkpoint", now),
  ];
  return element(
    "section",
    "run",
    element("div", "title", title),
    headlines(run),
    split("Peak since warm-up", run.peak_share_ratio, (use) => use),
    split("The unused part, by cause", run.unused_ratio, (cause) => colourOf(cause, run)),
    split("Step time, by phase", run.phase_ratio, (phase) => colourOf(phase, run)),
    Boolean(stall) && element("p", "finding", stall),
    messages.map((message) => element("p", "finding", message)),
    evidenceOf(run.run, run.evidence, told),
    Boolean(run.absent.evidence) && element("p", "why", run.absent.evidence),
    Boolean(why) && !messages.includes(why) && element("p", "why", `No MFU: ${why}`),
    isUncompared && element("p", "why", run.absent.compared_ranks),
    charts.some(Boolean) && element("div", "charts", charts),
    ranks(run),
  );
}

function gpuCard({ gpus, nvml_problem: problem }) {
  const title = element("h2", "", "GPUs");
  if (!gpus.length) return problem ? [element("section", "", title, element("p", "why", `No readings: ${problem}`))] : [];
  const columns = [
    ["GPU", "", (gpu) => gpu.index],
    ["Model", "wide", (gpu) => gpu.name],
    ["Run", "wide", (gpu) => gpu.runs.join(", ")],
    ["Busy", "number", (gpu) => wholePercent(gpu.utilization_ratio)],
    ["Memory", "number wide", (gpu) => unit("GiB", 2 ** 30)(gpu.memory_used_bytes)],
    ["Power", "number", (gpu) => unit("W")(gpu.power_watts)],
    ["Heat", "number", (gpu) => unit("°C")(gpu.temperature_celsius)],
    ["Trouble", "", (gpu) => element("span", `severity-${gpu.severity}`, gpu.trouble.join(", "))],
  ];
  return [element("section", "", title, table(columns, gpus))];
}

function show(answer) {
  const order = (run) => 2 * STATES.indexOf(run.state) + (run.findings.length ? 0 : 1);
  const runs = [...answer.runs].sort((one, other) => order(one) - order(other));
  const history = new Map(Object.entries(answer.history)); // a run may be named __proto__
  const cards = runs.map((run) => runCard(run, history.get(run.run) ?? [], answer.time));
  const scrolled = [...document.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
  document.getElementById("runs").replaceChildren(...cards, ...Object.entries(answer.expired_evidence).map(expiredCard));
  document.getElementById("gpus").replaceChildren(...gpuCard(answer));
  document.querySelectorAll(".scroll").forEach((each, n) => (each.scrollLeft = scrolled[n] ?? 0));
  document.getElementById("empty").hidden = runs.length > 0;
  document.getElementById("token").hidden = !runs.some((run) => run.absent.evidence);
  document.getElementById("simulated").hidden = !answer.simulated;
}

let shownAt = null;
let headers = {}; // the token stays in this tab's memory

document.getElementById("token").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = event.target.querySelector("input").value.trim();
  headers = /^[!-~]+$/.test(token) ? { Authorization: `Bearer ${token}` } : {};
  event.target.reset();
});

async function refresh() {
  const offline = document.getElementById("offline");
  try {
    const url = `api/v1/runs?history=true&worst=${RANKS}`;
    const reply = await fetch(url, { headers, cache: "no-store", signal: AbortSignal.timeout(5000) });
    if (!reply.ok) throw new Error(`HTTP ${reply.status}`);
    const answer = await reply.json();
    if (getSelection().isCollapsed || !shownAt || new Date() - shownAt > COPYING_MS) {
      show(answer);
      shownAt = new Date();
    }
    offline.hidden = true;
  } catch (error) {
    const since = shownAt ? ` This is as of ${shownAt.toLocaleTimeString()}.` : "";
    offline.textContent = `The daemon does not answer (${error.message}).${since}`;
    offline.hidden = false;
  }
  document.body.classList.toggle("stale", !offline.hidden);
  setTimeout(refresh, REFRESH_MS);
}

refresh();
