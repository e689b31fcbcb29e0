// From Prometheus's answers to what a panel draws, by Grafana's own transformations and overrides.
const data = require('@grafana/data');
const { lastValueFrom } = require('rxjs');

// Under Node. They come after the import, which would otherwise take this for a browser.
globalThis.navigator ??= { language: 'en-US', languages: ['en-US'] };
globalThis.window ??= globalThis;

const theme = data.createTheme({ colors: { mode: 'dark' } });
data.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(data.standardTransformers))].map((each) => ({
    id: each.id,
    name: each.name,
    transformation: () => Promise.resolve(each),
  }))
);

// The shapes that the Prometheus data source gives: a frame per series, or a table per query, which
// keeps its time and value columns when it is empty.
function framesOf(panel, stepSeconds) {
  return panel.targets.flatMap(({ refId, format, legendFormat }, index) => {
    const series = panel.answers[index];
    const time = (values) => ({ name: 'Time', type: 'time', config: { interval: stepSeconds * 1e3 }, values });
    if (format !== 'table') {
      return series.map(([labels, points]) => {
        const displayNameFromDS = legendFormat.replace(/{{(\w+)}}/g, (_, name) => labels[name]);
        const value = { name: 'Value', type: 'number', labels, config: { displayNameFromDS } };
        const fields = [time(points.map(([t]) => t * 1e3)), { ...value, values: points.map(([, v]) => v) }];
        return data.createDataFrame({ refId, fields });
      });
    }
    const names = [...new Set(series.flatMap(([labels]) => Object.keys(labels).sort()))];
    const fields = [
      time(series.map(([, [[t]]]) => t * 1e3)),
      ...names.map((name) => ({ name, type: 'string', values: series.map(([labels]) => labels[name] ?? '') })),
      { name: panel.targets.length > 1 ? `Value #${refId}` : 'Value', type: 'number', values: series.map(([, [[, v]]]) => v) },
    ];
    return [data.createDataFrame({ refId, fields })];
  });
}

function registryFor({ defaults, overrides }) {
  const ids = new Set([
    ...Object.keys(defaults).filter((key) => key !== 'custom'),
    ...Object.keys(defaults.custom ?? {}).map((key) => `custom.${key}`),
    ...overrides.flatMap((override) => override.properties.map((property) => property.id)),
  ]);
  return new data.FieldConfigOptionsRegistry(() =>
    [...ids].map((id) => ({
      id,
      name: id,
      path: id.replace('custom.', ''),
      isCustom: id.startsWith('custom.'),
      process: (value) => structuredClone(value),
      shouldApply: (field) => field.type !== 'time',
    }))
  );
}

async function prepare(panel, stepSeconds) {
  const fieldConfig = { overrides: [], ...panel.fieldConfig };
  const transformed = data.transformDataFrame(panel.transformations ?? [], framesOf(panel, stepSeconds));
  return data.applyFieldOverrides({
    data: await lastValueFrom(transformed),
    fieldConfig,
    fieldConfigRegistry: registryFor(fieldConfig),
    replaceVariables: (text) => text,
    theme,
    timeZone: 'utc',
  });
}

module.exports = { prepare, theme };
