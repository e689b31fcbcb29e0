// Reads a page's dump on standard input, and prints each table's rows as Grafana would word them.
const data = require('@grafana/data');
const { prepare } = require('./frames');

async function main() {
  const page = JSON.parse(require('fs').readFileSync(0, 'utf8'));
  const tables = {};
  for (const panel of page.panels) {
    const frames = await prepare(panel, page.range[2]);
    if (frames.length > 1) throw new Error(`the queries of "${panel.title}" were not merged`);
    const { fields = [], length = 0 } = frames[0] ?? {};
    const cell = (field, row) => [
      data.getFieldDisplayName(field, frames[0], frames),
      data.formattedValueToString(field.display(field.values[row])),
    ];
    tables[panel.title] = Array.from({ length }, (_, row) => Object.fromEntries(fields.map((field) => cell(field, row))));
  }
  console.log(JSON.stringify(tables));
}

main();
