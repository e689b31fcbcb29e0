// Shows one run, for the page and for the HTML report. It formats and draws; every figure is perfd's.
// `run` is an entry of `runs` in `perfd report --json`. The page adds `live` and `recent` while it goes on.

const NAMED_COLOURS = 4;
const LEAST_SHOWN_RATIO = 0.0005;
const [MOST_RANKS, MOST_EVENTS, MOST_LOSSES] = [128, 24, 4];
const PEAK_SOURCES = new Map([
  ["client", "given by the trainer"],
  ["file", "from the peaks file"],
  ["table", "from perfd's table"],
  ["node", "from perfd's table"],
  ["measured", "measured, so the MFU is higher than with a datasheet's peak"],
]);
const CHARTS = [
  { title: "MFU", key: "mfu_ratio", format: percent, axisFormat: shortPercent, colour: "model" },
  { title: "Tokens/s", key: "tokens_per_second", format: figure, axisFormat: short, colour: "calm" },
];

// A state from a file never enters a class.
const LEVELS = new Map([
  ["running", "good"], ["paused", "info"], ["starting", "info"], ["stalled", "critical"], ["restarting", "critical"],
  ["failed", "critical"], ["silent", "critical"], ["did_not_end", "warning"],
]);
const badge = (state) => element("span", `badge ${LEVELS.get(state) ?? "quiet"}`, words(state));
const paragraph = (className, text) => element("p", className, sentence(text));

function runView(run, price) {
  const overview = card("overview", null, heading(run), run.run !== null && [headlines(run), peakLine(run, price)], notes(run));
  const details = run.run === null ? [eventsCard(run)] : [
    findingsCard(run), chartsCard(run), causesCard(run), eventsCard(run), evidenceCard(run), ranksCard(run),
  ];
  return keyed(run.id ?? run.run ?? "", element("article", "run", overview, details));
}

function heading(run) {
  const facts = [
    isKnown(run.step) && `step ${whole(run.step)}`,
    isKnown(run.world_devices) && `${whole(run.world_devices)} × ${run.device === "unknown" ? "unknown device" : run.device}`,
    isKnown(run.start_time) && `started ${fullTime(run.start_time)}`,
    isKnown(run.end_time) && `${run.ended ? "ended" : "last report"} ${dayAndTime(run.end_time)}`,
    isKnown(run.wall_seconds) && (run.live ? `${elapsed(run.wall_seconds)} so far` : `took ${duration(run.wall_seconds)}`),
    isKnown(run.exit_code) && `exit code ${run.exit_code}`,
    !run.live && run.hosts.length > 0 && `recorded on ${run.hosts[0]}${run.hosts.length > 1 ? ` and ${run.hosts.length - 1} more` : ""}`,
    ...Object.entries(run.labels ?? {}).map(([key, value]) => `${key}: ${value}`),
  ];
  const name = run.run ?? "A command without a run";
  const quoted = (argument) => (/^[\w@%+=:,./*-]+$/.test(argument) ? argument : `'${argument.replaceAll("'", `'"'"'`)}'`);
  return [
    element("div", "title", element("h2", "", run.href ? link(run.href, name) : name), badge(run.state), run.simulated && badge("simulated")),
    element("p", "facts soft", facts.filter(Boolean).map((fact) => element("span", "", fact))),
    isKnown(run.command) && element("pre", "command", run.command.map(quoted).join(" ")),
  ];
}

function headlines(run) {
  const rates = run.live ?? run;
  const hasSamplesOnly = !isKnown(rates.tokens_per_second) && isKnown(rates.samples_per_second);
  const mean = (format, key) => (run.live ? isKnown(run[key]) && `now; ${format(run[key])} overall` : "overall");
  const figures = [
    ["MFU", percent(rates.mfu_ratio), mean(percent, "mfu_ratio")],
    isKnown(run.update_mfu_ratio) && ["MFU of updates", percent(run.update_mfu_ratio)],
    hasSamplesOnly ? ["Samples/s", short(rates.samples_per_second)] : ["Tokens/s", short(rates.tokens_per_second), mean(short, "tokens_per_second")],
    ["Step time", duration(rates.step_seconds)],
    isKnown(rates.eta_seconds) && ["ETA", duration(rates.eta_seconds)],
    ["Goodput", percent(run.goodput_ratio), run.restarts > 0 && `${whole(run.restarts)} restart${run.restarts > 1 ? "s" : ""}`],
    isKnown(run.trained_tokens) && ["Tokens", short(run.trained_tokens), run.trained_estimated && "estimated"],
    ["Device-hours", figure(run.device_hours)],
    isKnown(run.cost) && ["Cost", money(run.cost)],
    isKnown(run.cost) && ["Cost/M tokens", money(run.cost_per_million_tokens)],
  ];
  const pair = ([name, value, below]) =>
    keyed(name, element("div", "", element("dt", "", term(name, FIGURES.get(name))), element("dd", "", value), below && element("small", "soft", below)));
  return element("dl", "figures", figures.filter(Boolean).map(pair));
}

function peakLine(run, price) {
  const peak = run.device_peak_flops_per_second;
  const source = PEAK_SOURCES.get(run.peak_source) ?? run.peak_source;
  const sentences = [
    isKnown(peak) && `The peak is ${whole(run.world_devices)} × ${digits(5)(peak / 1e12)} TFLOP/s (${run.precision}, ${source}).`,
    run.attention && `The attention convention is "${run.attention}".`,
    run.flops_source === "counted" && "The FLOPs are counted, so they include padding and full attention.",
    isKnown(price) && `The price is ${digits(6)(price)} per device-hour.`,
  ].filter(Boolean);
  return sentences.length > 0 && element("p", "peak soft", sentences.join(" "));
}

const notes = (run) => run.notes.length > 0 && element("ul", "notes soft", run.notes.map((note) => element("li", "", sentence(note))));

function findingsCard(run) {
  // A summary has no events, which would show the findings that have cleared.
  const cleared = run.events.length ? [] : run.earlier_findings;
  const shown = [
    ...run.findings.map((finding) => paragraph("finding", finding.message)),
    ...cleared.map((finding) => paragraph("finding cleared", `Earlier: ${finding.message}`)),
  ];
  return shown.length > 0 && card("findings", run.live ? "Findings" : "Findings at the end", shown);
}

function chartsCard(run) {
  if (!run.history?.points.length) return null;
  const to = run.end_time ?? run.update_time;
  const hasChoice = isKnown(run.recent) && to - run.start_time > 2 * run.recent.span_seconds;
  const isRecent = hasChoice && Boolean(choices.get("is recent"));
  const isLate = run.events.some((event) => event.kind === "recording"); // the daemon is younger than the run
  const wholeRun = [run.history, isLate ? run.history.points[0].time : run.start_time];
  const [history, from] = isRecent ? [run.recent, to - run.recent.span_seconds] : wholeRun;
  const option = (text, value) => withAttributes(button("", () => choose("is recent", value), text), { "aria-pressed": value === isRecent });
  const charts = CHARTS.map((each) => chart(each, history, run.events, from, Math.max(to, from + 1)));
  const options = hasChoice && element("div", "options", option("Whole run", false), option("Last 10 min", true));
  const body = charts.some(Boolean) ? element("div", "charts", charts) : element("p", "soft", "No step was reported in this time.");
  return card("rates", "Over time", options, body);
}

// The trainer's own phases take a few colours in turn. Their names never enter a style.
function colouring(run) {
  const named = Object.keys(run.phase_ratio ?? {}).filter((name) => !CAUSES.has(name));
  return (name) => ({ background: `var(--${CAUSES.has(name) ? name : `named-${Math.max(named.indexOf(name), 0) % NAMED_COLOURS}`})` });
}

function bar(shares, colour) {
  const part = ([name, share]) => {
    const made = withAttributes(element("div", "", share >= 0.12 && element("span", "", name)), { style: { ...colour(name), flexGrow: 1000 * share } });
    return keyed(name, explained(made, `${name} ${percent(share)}. ${meaningOf(name)}`));
  };
  return element("div", "bar", shares.map(part));
}

function causesCard(run) {
  const colour = colouring(run);
  const chip = (name) => withAttributes(element("i", "chip"), { style: colour(name) });
  const causes = run.causes.filter((each) => each.device_hours >= LEAST_SHOWN_RATIO * run.device_hours || each.peak_ratio >= LEAST_SHOWN_RATIO);
  if (!causes.some((each) => each.cause !== "startup")) return null;
  const ofPeak = causes.filter((each) => isKnown(each.peak_ratio)).map((each) => [each.cause, each.peak_ratio]);
  const columns = [
    { title: "Cause", value: (each) => each.cause, show: (name) => [chip(name), term(name, meaningOf(name))] },
    { title: "What it is", classes: "wide soft", value: (each) => meaningOf(each.cause) },
    ofPeak.length > 0 && numbers("Of the peak", (each) => each.peak_ratio, percent),
    numbers("Device-hours", (each) => each.device_hours, partOf(run.device_hours)),
    isKnown(run.cost) && numbers("Cost", (each) => each.cost, partOf(run.cost)),
  ];
  const phases = Object.entries(run.phase_ratio ?? {}).filter(([, share]) => share >= LEAST_SHOWN_RATIO);
  const legend = phases.map(([name, share]) => keyed(name, element("li", "", chip(name), term(name, meaningOf(name)), ` ${percent(share)}`)));
  const losses = run.losses.filter((loss) => loss.time_ratio >= 0.02).slice(0, MOST_LOSSES);
  return card(
    "causes",
    ofPeak.length ? "Where the peak went" : "Where the time went",
    ofPeak.length > 0 && [element("p", "soft", "The bar is all the FLOPs that the devices could have done since the warm-up."), bar(ofPeak, colour)],
    table("causes", columns.filter(Boolean), causes, { keyOf: (each) => each.cause }),
    losses.length > 0 && [element("h4", "", "What to fix first"), element("ol", "losses", losses.map(lossItem))],
    phases.length > 0 && [element("h4", "", "Step time, by phase"), keyed("phases", bar(phases, colour)), element("ul", "legend", legend)],
  );
}

function lossItem({ cause, time_ratio: share, mfu_ratio: mfu, cost, advice }) {
  const what = element("b", "", cause === "kernels" ? "slow kernels" : cause);
  const gain = isKnown(mfu) && ` Without it, MFU would be ${percent(mfu)}.`;
  return keyed(cause, element("li", "", what, `: ${wholePercent(share)} of the time`, isKnown(cost) && `, which cost ${money(cost)}`, ".", gain, " ", advice));
}

const EVENT_LEVELS = new Map([
  ...["start", "recording", "end", "pause", "stage"].map((kind) => [kind, "quiet"]),
  ...["stall", "restart", "silent", "failed", "failed_rank", "hung_rank"].map((kind) => [kind, "critical"]),
]);

function eventsCard(run) {
  const { events, omitted_events: omitted } = run;
  const isCut = events.length > MOST_EVENTS && !choices.get("all events");
  const notable = isCut ? events.filter((event) => event.kind !== "pause") : events;
  const hasGap = isCut && notable.length > MOST_EVENTS;
  const [first, last] = hasGap ? [notable.slice(0, MOST_EVENTS / 3), notable.slice((-2 * MOST_EVENTS) / 3)] : [notable, []];
  const item = ({ time, end_time: endTime, kind, rank, step, message }) => {
    const facts = [isKnown(step) && `step ${whole(step)}`, endTime - time >= 1 && `for ${elapsed(endTime - time)}`].filter(Boolean);
    const when = element("span", "when", element("time", "", timeWithin(run.wall_seconds)(time)), element("span", "soft", facts.join(", ")));
    return keyed(`${kind} ${rank} ${time}`, element("li", EVENT_LEVELS.get(kind) ?? "warning", when, element("span", "what", sentence(message))));
  };
  return events.length > 0 && card(
    "events",
    "What happened",
    element("ol", "timeline", first.map(item), hasGap && element("li", "quiet soft", "…"), last.map(item)),
    isCut && button("more", () => choose("all events", true), `Show all ${whole(events.length)}`),
    omitted > 0 && element("p", "soft", `The record has dropped ${whole(omitted)} other events.`),
  );
}

function rankGroup({ title, threads }, isOpen) {
  const stacks = threads.map(({ thread, frames, omitted, omitted_at: at }) => {
    const lines = frames.map(({ file, line, function: inside, library }) => element("li", library ? "soft" : "", `${file}:${line} in ${inside}`));
    if (omitted) lines.splice(at, 0, element("li", "soft", `… ${whole(omitted)} more frames`));
    return element("ol", "stack", threads.length > 1 && element("li", "thread", `thread ${thread}`), lines);
  });
  return keyed(title, withAttributes(element("details", "", element("summary", "", title), stacks), isOpen ? { open: "" } : {}));
}

function evidenceCard({ evidence }) {
  if (!evidence) return null;
  const what = evidence.kind === "hang" ? ["the hang", "an earlier stall"] : ["the crash", "an earlier crash"];
  return card(
    "evidence",
    `Evidence of ${what[Number(evidence.earlier)]}, ${exactTime(evidence.time)}`,
    paragraph("", evidence.message),
    [...evidence.failures, ...evidence.stacks].map((group, n) => rankGroup(group, n === 0 && !evidence.earlier)),
    evidence.omitted_ranks > 0 && element("p", "soft", `${whole(evidence.omitted_ranks)} more ranks have other stacks.`),
  );
}

function ranksCard(run) {
  if (run.ranks.length < 2) return null;
  const columns = [
    { title: "Rank", value: (rank) => rank.rank },
    run.ranks.some((rank) => isKnown(rank.pipeline_stage)) && { title: "Stage", value: (rank) => rank.pipeline_stage },
    { title: "Host", classes: "name", value: (rank) => rank.host },
    !["did_not_end", "unknown"].includes(run.state) && { title: "State", classes: "wide", value: (rank) => rank.state, show: badge },
    numbers("Step", (rank) => rank.step, whole, "wide"),
    numbers("Time/FLOP", (rank) => rank.seconds_per_flop_to_median_ratio, wholePercent),
    numbers("Data wait", (rank) => rank.data_ratio, wholePercent),
    numbers("Communication", (rank) => rank.communication_ratio, wholePercent, "wide"),
    { title: "Trouble", classes: "trouble", value: (rank) => words(rank.findings.join(", ")) },
  ];
  // Only a finding moves a row, so that a live table holds still.
  const ranks = [...run.ranks].sort((one, other) => !one.findings.length - !other.findings.length || one.rank - other.rank);
  return card(
    "ranks",
    `${whole(ranks.length)} ranks`,
    table("ranks", columns.filter(Boolean), ranks, { keyOf: (rank) => rank.rank, most: MOST_RANKS }),
    run.omitted_ranks > 0 && element("p", "soft", `These are the worst. The record has dropped ${whole(run.omitted_ranks)} other ranks.`),
  );
}

function glossary() {
  const entries = [...FIGURES].map(([name, text]) => element("p", "", element("b", "", name), ` ${text}`));
  return element("details", "glossary", element("summary", "", "What the figures mean"), entries);
}
