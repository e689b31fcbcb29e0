// The daemon's page: what needs attention, the runs, the past runs and the GPUs.
// `#run=NAME` shows the latest launch under a name, and `#record=ID` one launch.

const [REFRESH_MS, TIMEOUT_MS] = [2000, 10000];
const RECENT = { span_seconds: 600, interval_seconds: 5, longest_gap_seconds: 15 }; // of `history` in /api/v1/runs
const [MOST_NOTICES, MOST_RUNS, MOST_PAST_RUNS] = [6, 200, 20];
const DEFAULT_URL = /^http:\/\/(127\.0\.0\.1|localhost):9473$/;
const OVER = new Set(["finished", "exited", "cancelled", "failed", "silent", "did_not_end"]);
const [offline, search, tokenForm] = ["offline", "search", "token"].map((id) => document.getElementById(id));

let seen = null; // the daemon's latest answers
let headers = {}; // the token stays in this tab's memory

const addressOf = (key, value) => `#${new URLSearchParams({ [key]: value })}`;

async function get(path, query = {}) {
  const options = { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) };
  const reply = await fetch(`api/v1/${path}?${new URLSearchParams(query)}`, options);
  if (!reply.ok) throw Object.assign(new Error(`HTTP ${reply.status}`), { status: reply.status });
  return reply.json();
}

async function load(address) {
  const asked = new URLSearchParams(address.slice(1));
  const [answer, records] = await Promise.all([get("runs", { ranks: false, notices: true }), get("records")]);
  const isHome = !asked.has("run") && !asked.has("record");
  const name = isHome && answer.runs.length === 1 ? answer.runs[0].run : asked.get("run");
  const brief = [...records.current, ...records.past].find((each) => each.run === name || each.id === asked.get("record"));
  const [report, details] = await Promise.all([
    brief && get(`records/${encodeURIComponent(brief.id)}`),
    records.current.includes(brief) && get("runs", { run: brief.run, history: true }),
  ]);
  const run = report && details?.runs?.length ? withLiveFigures(report, details) : report;
  return { address, isHome, answer, records, run, loadedAt: Date.now() / 1000 };
}

// A record may be a few seconds old, and has only the overall rates.
function withLiveFigures(report, { runs: [view], history, time }) {
  if (!view.local_devices) return { ...report, state: view.state };
  const ranks = view.ranks.map((rank) => ({
    ...rank,
    data_ratio: rank.recent.data_ratio ?? rank.phase_ratio?.data,
    communication_ratio: rank.phase_ratio?.communication,
  }));
  // The live rates stay up for a while after the last step.
  const isTrue = (point) => point.time <= view.last_step_time_seconds || !(point.mfu_ratio || point.tokens_per_second);
  const recent = { ...RECENT, points: Object.values(history)[0].filter(isTrue) };
  const { state, step, findings, evidence } = view;
  const reasons = [view.absent.mfu_ratio, view.absent.evidence].filter((why) => why && !findings.some((each) => each.message === why));
  const notes = [...new Set([...report.notes, ...reasons])];
  return { ...report, state, step, findings, evidence, ranks, omitted_ranks: 0, notes, recent, live: view, update_time: time };
}

function stateOf({ run: name, state }) {
  if (!offline.hidden && !OVER.has(state)) return "unknown";
  return seen.answer.notices.some((each) => each.run === name && each.kind === "restarting") ? "restarting" : state;
}

function attentionCard(notices, now) {
  const item = ({ kind, level, run, title, since, message }) => {
    const age = OVER.has(kind) ? `${elapsed(now - since)} ago` : `for ${elapsed(now - since)}`;
    const head = element("div", "", element("b", "", run === null ? title : link(addressOf("run", run), title)), " ", element("span", "age", age));
    return keyed(`${kind} ${run ?? title}`, element("li", level, head, element("div", "what", sentence(message))));
  };
  const shown = choices.get("all notices") ? notices : notices.slice(0, MOST_NOTICES);
  const more = shown.length < notices.length && button("more", () => choose("all notices", true), `Show all ${whole(notices.length)}`);
  return notices.length > 0 && card("attention", "Needs attention", element("ul", "notices", shown.map(item)), more);
}

function listCard(key, title, columns, rows, options) {
  const query = search.value.trim().toLowerCase();
  const found = rows.filter((row) => `${row.run} ${words(row.state)} ${row.device}`.toLowerCase().includes(query));
  const count = found.length < rows.length ? `${whole(found.length)} of ${whole(rows.length)}` : whole(rows.length);
  const body = found.length ? table(key, columns, found, options) : element("p", "soft", "No run matches the search.");
  return rows.length > 0 && card(key, [title, " ", element("span", "soft", count)], body);
}

const nameColumn = (address) => ({
  title: "Run",
  classes: "name",
  value: (run) => run.run,
  show: (name, run) => withAttributes(link(address(run), name), { title: printable(name) }),
});

function runsCard(runs) {
  const rates = (run) => (run.local_devices ? run : run.overall); // a run that has ended keeps its overall rates
  const columns = [
    nameColumn((run) => addressOf("run", run.run)),
    { title: "State", classes: "state", value: stateOf, show: badge },
    numbers("MFU", (run) => rates(run).mfu_ratio, percent),
    numbers("Tokens/s", (run) => rates(run).tokens_per_second, short, "wide"),
    numbers("Step", (run) => run.step, whole, "wide long"),
    numbers("Devices", (run) => run.world_devices, whole, "wide"),
    numbers("ETA", (run) => run.eta_seconds, duration, "wide long"),
    {
      title: "Trouble",
      classes: "trouble",
      value: (run) => words([...new Set(run.findings.map((each) => each.kind))].join(", ")),
      show: (kinds, run) => kinds && term(kinds, run.findings.slice(0, 3).map((each) => each.message).join(" ")),
    },
  ];
  // By name, so that no row moves when its run pauses.
  return listCard("runs", "Runs", columns, [...runs].sort(comparing((run) => run.run)), { keyOf: (run) => run.run, most: MOST_RUNS });
}

function pastCard(title, past) {
  const columns = [
    nameColumn((run) => addressOf("record", run.id)),
    { title: "State", classes: "state", value: (run) => run.state, show: badge },
    numbers("Ended", (run) => run.end_time ?? run.update_time, dayAndTime, "date"),
    numbers("Took", (run) => run.wall_seconds, duration),
    numbers("MFU", (run) => run.mfu_ratio, percent, "wide"),
    numbers("Step", (run) => run.step, whole, "wide"),
    numbers("Tokens", (run) => run.trained_tokens, short, "wide"),
    numbers("Device-hours", (run) => run.device_hours, figure, "wide"),
  ];
  return listCard("past", title, columns, past, { keyOf: (run) => run.id, most: MOST_PAST_RUNS });
}

function gpusCard({ gpus, nvml_problem: problem }) {
  if (!gpus.length) return Boolean(problem) && card("gpus", "GPUs", element("p", "soft", `No GPU readings: ${problem}`));
  const columns = [
    { title: "GPU", value: (gpu) => gpu.index },
    { title: "Model", classes: "name wide", value: (gpu) => gpu.name },
    { title: "Run", classes: "name wide", value: (gpu) => gpu.runs.join(", ") },
    numbers("Busy", (gpu) => gpu.utilization_ratio, wholePercent),
    numbers("Memory", (gpu) => gpu.memory_used_bytes, unit("GiB", 2 ** 30), "wide"),
    numbers("Power", (gpu) => gpu.power_watts, unit("W")),
    numbers("Heat", (gpu) => gpu.temperature_celsius, unit("°C")),
    { title: "Trouble", classes: "trouble", value: (gpu) => gpu.trouble.join(", ") },
  ];
  return card("gpus", "GPUs", table("gpus", columns, gpus, { keyOf: (gpu) => `${gpu.index} ${gpu.uuid}` }));
}

function emptyCard(hasPast) {
  const url = new URL(".", location.href).href.replace(/\/$/, "");
  const isDefault = DEFAULT_URL.test(url);
  const steps = [
    !isDefault && [element("p", "", "Tell the trainer where this daemon is. Through a tunnel, the address may differ on the trainer's node."), element("pre", "", `export PERFD_URL=${url}`)],
    element("p", "", "Start any PyTorch script under perfd. The script needs no change."),
    element("pre", "", "perfd run -- python train.py"),
    element("p", "", "In any other loop, add this after each step, on every rank:"),
    element("pre", "", "import perfd; perfd.client.report(step, tokens, flops)"),
    paragraph("", "If you have done so and see nothing, run `perfd doctor` where the trainer runs."),
  ];
  if (!hasPast) return card("empty", "No run has reported yet", steps);
  return card("empty", "No run is reporting now", element("details", "", element("summary", "", "How to start one"), steps));
}

function askForToken(prompt) {
  tokenForm.hidden = !prompt;
  tokenForm.querySelector("span").textContent = prompt || "";
}

// The daemon has a read token, and this tab does not have it.
function lock() {
  [seen, offline.hidden, search.hidden] = [null, true, true];
  patch(document.querySelector("main"), []);
  askForToken(headers.Authorization ? "That token is wrong. Enter the daemon's read token:" : "This daemon needs a token. Enter its read token:");
}

function draw() {
  if (!seen) return;
  const { isHome, answer, records, run } = seen;
  const isCurrent = run && records.current.some((each) => each.id === run.id);
  const shown = run && runView(isCurrent ? { ...run, state: stateOf(run), href: isHome && addressOf("run", run.run) } : run);
  const notices = answer.notices.filter((each) => isHome || each.run === null || (isCurrent && each.run === run.run));
  const cards = isHome ? [
    attentionCard(notices, answer.time),
    answer.runs.length === 0 && emptyCard(records.past.length > 0),
    shown || runsCard(answer.runs),
    pastCard("Past runs", records.past),
    gpusCard(answer),
  ] : [
    element("p", "back", link("#", "← All runs")),
    isCurrent && attentionCard(notices, answer.time),
    shown || card("missing", "This daemon does not have that run", paragraph("", "If the run was recorded, `perfd runs` lists it.")),
    run && pastCard("Other launches of this run", records.past.filter((each) => each.run === run.run && each.id !== run.id)),
  ];
  patch(document.querySelector("main"), [...cards, Boolean(shown) && glossary()].filter(Boolean));
  search.hidden = !isHome || (answer.runs.length < 2 && records.past.length < 2);
  if (search.hidden) search.value = "";
  const lacksEvidence = run ? (run.live ?? run).absent.evidence : answer.runs.some((each) => each.absent.evidence);
  askForToken(lacksEvidence && "If this daemon has a token for writes, enter it to see the evidence:");
  document.getElementById("simulated").hidden = !answer.simulated;
  document.title = `${offline.hidden ? "" : "(offline) "}${isHome || !run ? "" : `${printable(run.run)} · `}perfd`;
}

async function refresh() {
  const sent = headers;
  try {
    const loaded = await load(location.hash);
    if (loaded.address !== location.hash) return; // the reader has moved on
    if (seen && seen.address !== loaded.address) scrollTo(0, 0);
    [seen, offline.hidden] = [loaded, true];
  } catch (error) {
    if (sent !== headers) return; // a new token is being tried
    const since = seen ? ` This page shows the data from ${clockTime(seen.loadedAt)}.` : "";
    offline.textContent = `The daemon does not answer (${error.message}).${since}`;
    offline.hidden = false;
    if (error.status === 401) lock();
  }
  document.body.classList.toggle("stale", !offline.hidden);
  draw();
}

tokenForm.addEventListener("submit", (event) => {
  event.preventDefault();
  const token = tokenForm.querySelector("input").value.trim();
  headers = /^[!-~]+$/.test(token) ? { Authorization: `Bearer ${token}` } : {};
  tokenForm.reset();
  refresh();
});
search.addEventListener("input", draw);
addEventListener("hashchange", () => {
  hideTip();
  refresh();
});

const keepFresh = () => refresh().finally(() => setTimeout(keepFresh, REFRESH_MS));
keepFresh();
