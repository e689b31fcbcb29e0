// Draws one rate over time. Hover, a tap or the arrow keys show a point's value and clock time.

const SNAP_PIXELS = 8; // a finger cannot hit a dip that is one pixel wide
const MARKED_EVENTS = new Set(["pause", "stall", "restart"]);

function roundAbove(value) {
  const size = 10 ** Math.floor(Math.log10(value));
  return size * [1.2, 1.6, 2, 3, 4, 5, 6, 8, 10, 12].find((factor) => factor * size >= 1.04 * value);
}

// A point of `history` is the mean of the `interval_seconds` from its `time`. The chart spans `from` to `to`.
function chart({ title, key, format, axisFormat, colour }, history, events, from, to) {
  const length = history.interval_seconds;
  const points = history.points.filter((point) => isKnown(point[key]) && point.time + length > from && point.time < to);
  if (!points.some((point) => point[key] > 0)) return null;
  const highest = roundAbove(Math.max(...points.map((point) => point[key])));
  const xOf = (time) => Math.min(Math.max((100 * (time - from)) / (to - from), 0), 100);
  const yOf = (point) => 100 - (100 * point[key]) / highest;
  const middleOf = (point) => xOf(point.time + length / 2);

  const stretches = [];
  points.forEach((point, n) => {
    if (!n || point.time - points[n - 1].time > (history.longest_gap_seconds ?? length)) stretches.push([]);
    stretches.at(-1).push(point);
  });
  const marked = events.filter((event) => MARKED_EVENTS.has(event.kind) && (event.end_time ?? event.time) >= from);
  const picture = vector("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", style: { color: `var(--${colour})` } });
  for (const { kind, time, end_time: endTime } of marked) {
    const [x, width] = [xOf(time), Math.max(xOf(endTime ?? time) - xOf(time), 0.25)];
    picture.append(vector("rect", { class: `band-${kind}`, x, width, y: 0, height: 100 }));
  }
  picture.append(vector("path", { class: "grid", d: "M0,0 H100 M0,50 H100 M0,100 H100" }));
  for (const stretch of stretches) {
    const [first, last] = [stretch[0], stretch.at(-1)];
    const corners = stretch.map((point) => [middleOf(point), yOf(point)]);
    const line = `M${xOf(first.time)},${yOf(first)} L${corners.join(" L")} H${xOf(last.time + length)}`;
    const area = `${line} V100 H${xOf(first.time)} Z`;
    picture.append(vector("path", { class: "area", d: area }), vector("path", { class: "line", d: line }));
  }

  function show(plot, point) {
    const box = plot.getBoundingClientRect();
    const isThen = (event) => event.time < point.time + length && (event.end_time ?? event.time) > point.time;
    const lines = [
      element("b", "", `${title} ${format(point[key])}`),
      element("div", "", exactTime(point.time), length >= 60 && `, the mean of ${duration(length)}`),
      ...marked.filter(isThen).slice(0, 2).map((event) => element("div", "", event.message)),
    ];
    plot.shownTime = point.time;
    showTip(box.left + (box.width * middleOf(point)) / 100, box.top + (box.height * yOf(point)) / 100, lines, true);
  }

  function follow({ currentTarget: plot, clientX }) {
    const box = plot.getBoundingClientRect();
    const distance = (point) => Math.abs(box.left + (box.width * middleOf(point)) / 100 - clientX);
    const nearest = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    const near = points.filter((point) => distance(point) <= SNAP_PIXELS);
    const lowest = near.reduce((best, point) => (point[key] < best[key] ? point : best), nearest);
    show(plot, lowest[key] < 0.9 * nearest[key] ? lowest : nearest);
  }

  function step({ currentTarget: plot, key: pressed }) {
    const at = points.findIndex((point) => point.time >= plot.shownTime);
    const move = { ArrowLeft: -1, ArrowRight: 1 }[pressed];
    if (move) show(plot, at < 0 ? points.at(-1) : (points[at + move] ?? points[at]));
  }

  const plot = withAttributes(element("div", "plot", picture), {
    ...{ role: "img", tabindex: 0, "aria-label": `${title} from ${exactTime(from)} to ${exactTime(to)}` },
    ...{ onpointermove: follow, onpointerdown: follow, onkeydown: step, onpointerleave: hideTip, onblur: hideTip },
  });
  const labels = (className, texts) => element("div", className, texts.map((text) => element("span", "", text)));
  return keyed(key, element(
    "figure",
    "",
    element("figcaption", "", title),
    labels("y-axis", [highest, highest / 2, 0].map(axisFormat)),
    plot,
    labels("x-axis", [from, (from + to) / 2, to].map(timeWithin(to - from))),
  ));
}
