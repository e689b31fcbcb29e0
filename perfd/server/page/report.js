// Shows the report that `perfd report --html` has put into this file.

const report = JSON.parse(document.getElementById("report").textContent);

function draw() {
  const total = report.runs.length > 1 && isKnown(report.device_hours) && card(
    "total",
    `All ${whole(report.runs.length)} runs`,
    element("p", "", `${figure(report.device_hours)} device-hours`, isKnown(report.cost) && `, which cost ${money(report.cost)}`),
  );
  const views = report.runs.map((run) => runView(run, report.price));
  patch(document.querySelector("main"), [total, ...report.notes.map((note) => card("total", null, paragraph("", note))), ...views, glossary()].filter(Boolean));
}

document.title = `${printable(report.runs[0].run ?? "A command")} · perfd report`;
draw();
