// Writes numbers, times and names as people read them, and explains perfd's words.
// perfd/server/_page_files.py joins the scripts of this folder into one module.

const UNKNOWN = "–";

// As the terminal does: what a browser would hide or act on is spelt out.
const printable = (text) =>
  String(text).replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });

const isKnown = (value) => value !== null && value !== undefined;
const known = (format) => (value) => (isKnown(value) ? format(value) : UNKNOWN);
const digits = (count, more) => new Intl.NumberFormat("en-US", { maximumSignificantDigits: count, ...more }).format;
const percent = known((ratio) => (ratio > 0 && ratio < 0.0005 ? "<0.1%" : `${(100 * ratio).toFixed(1)}%`));
const wholePercent = known((ratio) => `${Math.round(100 * ratio)}%`);
const whole = known((count) => Math.round(count).toLocaleString("en-US"));
const short = known(digits(3, { notation: "compact" }));
const threeDigits = digits(3);
const figure = known((value) => (value >= 99.95 ? whole(value) : threeDigits(value)));
const shortPercent = (ratio) => `${figure(100 * ratio)}%`;
const cents = new Intl.NumberFormat("en-US", { minimumFractionDigits: 2, maximumFractionDigits: 2 }).format;
const money = known((amount) => (amount >= 1 || !amount ? cents(amount) : threeDigits(amount)));
// Gives a column the decimals that its total needs for four digits.
const partOf = (total) => {
  const decimals = Math.min(Math.max(3 - Math.floor(Math.log10(total || 1)), 0), 20);
  return known(new Intl.NumberFormat("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals }).format);
};
const unit = (name, size = 1) => known((amount) => `${Math.round(amount / size)} ${name}`);
const words = (name) => name.replaceAll("_", " ");
const duration = known((seconds) => {
  const units = [["days", 86400], ["h", 3600], ["min", 60], ["s", 1]];
  const [name, size] = units.find(([, size]) => seconds >= (size > 1 ? 2 * size : 1)) ?? ["ms", 0.001];
  return `${figure(seconds / size)} ${name}`;
});
// For a time that goes on: it does not need three digits, and should not change at every refresh.
const elapsed = (seconds) => (seconds < 7200 ? unit(...(seconds < 120 ? ["s"] : ["min", 60]))(Math.max(seconds, 0)) : duration(seconds));

const timeFormat = (options) => {
  const format = new Intl.DateTimeFormat("en-US", { hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...options }).format;
  return known((unixTime) => format(1000 * unixTime));
};
const clockTime = timeFormat({ second: "2-digit" });
const dayAndTime = timeFormat({ month: "short", day: "numeric" });
const exactTime = timeFormat({ month: "short", day: "numeric", second: "2-digit" });
const fullTime = timeFormat({ year: "numeric", month: "short", day: "numeric", timeZoneName: "short" });
const timeWithin = (spanSeconds) => (spanSeconds < 12 * 3600 ? clockTime : dayAndTime);

const FIGURES = new Map([
  ["MFU", "Model FLOPs utilization: the share of the devices' peak FLOP/s that does the model's forward and backward work."],
  ["MFU of updates", "The MFU of the step time outside named phases, such as generation."],
  ["Tokens/s", "Tokens that the whole run trains on in a second, without padding."],
  ["Samples/s", "Samples that the whole run trains on in a second."],
  ["Step time", "The mean time from one step to the next."],
  ["ETA", "The time until the last step, with the usual pauses."],
  ["Goodput", "The share of the wall time that went into steps whose work was kept. Start-up, waits for data, pauses, stalls and restarts lower it."],
  ["Tokens", "The tokens of the whole run, with its warm-up."],
  ["Device-hours", "The number of devices, times the hours for which this launch has held them."],
  ["Cost", "The device-hours, times the price of one device-hour."],
  ["Cost/M tokens", "The cost, divided by the millions of tokens of this launch."],
  ["Time/FLOP", "The rank's forward and backward time for one FLOP, divided by the median rank's. At 150%, the rank takes 1.5 times as long, and the others wait for it."],
  ["Data wait", "The share of the rank's step time in which it waits for its loader."],
  ["Communication", "The share of the rank's step time in which it waits for the network or for other ranks. The slowest rank waits least."],
]);

const CAUSES = new Map([
  ["model", "The model's own FLOPs. This share is the MFU."],
  ["padding", "FLOPs spent on padding."],
  ["recompute", "FLOPs spent on recomputing activations."],
  ["data", "Waiting for the data loader."],
  ["eval", "Evaluation."],
  ["checkpoint", "Saving checkpoints."],
  ["other", "Other pauses."],
  ["stalled", "The run was stalled: no step was reported."],
  ["unused", "The rest of the step time. perfd cannot break it down, because no phase was timed."],
  ["steps", "Training steps."],
  ["kernels", "Forward and backward time beyond what the FLOPs need at the peak."],
  ["forward", "The forward pass."],
  ["backward", "The backward pass."],
  ["optimizer", "The optimizer's step."],
  ["communication", "Waiting for a transfer between ranks."],
  ["waiting", "Waiting for slower ranks."],
  ["bubble", "Waiting for other pipeline stages."],
  ["gc", "Python's garbage collection."],
  ["compile", "Compilation after the warm-up."],
  ["rest", "Code outside the model and the optimizer."],
  ["startup", "Start-up, warm-up, restarts and shutdown."],
]);
const meaningOf = (cause) => CAUSES.get(cause) ?? "A phase that the trainer has named.";
