// Draws a page's dump with Grafana's components. They have no state timeline, so that one is ours.
import * as data from '@grafana/data';
import * as ui from '@grafana/ui';
import { TableNG } from '@grafana/ui/unstable';
import * as React from 'react';
import { createRoot } from 'react-dom/client';
import { prepare, theme } from './frames';

const page = window.PAGE;
const [from, to] = page.range.map((seconds) => data.dateTime(seconds * 1e3));
const timeRange = { from, to, raw: { from, to } };
const GAP = 8;
const COLUMN = (window.innerWidth - GAP) / 24;
const ROW = 30 + GAP;

function Stat({ panel: { options, fieldConfig }, frames, ...size }) {
  const reduced = data.getFieldDisplayValues({ ...options, fieldConfig, data: frames, theme, replaceVariables: String });
  const width = size.width / reduced.length;
  const values = reduced.map(({ display }, n) => <ui.BigValue key={n} {...options} {...size} {...{ width, theme }} value={display} />);
  return <div style={{ display: 'flex' }}>{values}</div>;
}

function Table({ panel: { options, fieldConfig }, frames: [frame], ...size }) {
  if (!frame) return fieldConfig.defaults.noValue;
  data.cacheFieldDisplayNames([frame]);
  return <TableNG {...options} {...size} data={frame} />;
}

function Chart({ panel: { options }, frames, ...size }) {
  if (!frames.length) return 'No data';
  frames = frames.map((frame) => data.applyNullInsertThreshold({ frame })); // gaps, as in Grafana
  return <ui.TimeSeries {...size} {...{ frames, timeRange, options }} legend={options.legend} timeZone="utc" structureRev={1} />;
}

function Trend({ panel: { options }, frames, ...size }) {
  const x = data.fieldMatchers.get(data.FieldMatcherID.byName).get(options.xField);
  const y = (field, ...rest) => !x(field, ...rest);
  return <ui.TimeSeries {...size} {...{ frames, timeRange, options }} fields={{ x, y }} legend={options.legend} timeZone="utc" structureRev={1} />;
}

function Timeline({ frames, width, height }) {
  const left = 8 + 7 * Math.max(...frames.map(({ fields }) => fields[1].config.displayNameFromDS.length));
  const x = (ms) => left + ((width - left) * (ms - from)) / (to - from);
  const lane = (height - 44) / frames.length; // the rest is for the axis and the legend
  const legend = new Map();
  const lanes = frames.map(({ fields: [time, field] }, row) => (
    <g key={row} transform={`translate(0 ${row * lane})`}>
      <text y={lane / 2 + 4} fill="currentColor">{field.config.displayNameFromDS}</text>
      {field.values.map((value, n) => {
        const { text, color } = field.display(value);
        legend.set(text, color);
        const start = time.values[n];
        return <rect key={n} x={x(start)} width={x(start + time.config.interval) - x(start)} height={lane * 0.9} fill={color} />;
      })}
    </g>
  ));
  return (
    <svg width={width} height={height} fontSize={12} shapeRendering="crispEdges">
      {lanes}
      {[...legend].map(([text, color], n) => <text key={text} x={n * 120} y={height - 4} fill={color}>■ {text}</text>)}
    </svg>
  );
}

const KINDS = { stat: Stat, table: Table, timeseries: Chart, trend: Trend, 'state-timeline': Timeline };

function Panel({ panel, frames }) {
  const { x, y, w, h } = panel.gridPos;
  const place = { position: 'absolute', left: GAP + x * COLUMN, top: (y + 2) * ROW };
  if (panel.type === 'row') return <h5 style={{ ...place, marginTop: 4 }}>{panel.collapsed ? '▸' : '▾'} {panel.title}</h5>;
  const Kind = KINDS[panel.type];
  const chrome = { title: panel.title, description: panel.description, padding: panel.type === 'table' ? 'none' : 'md' };
  return (
    <div style={place}>
      <ui.PanelChrome {...chrome} width={w * COLUMN - GAP} height={h * ROW - GAP}>
        {(width, height) => <Kind {...{ panel, frames, width, height }} />}
      </ui.PanelChrome>
    </div>
  );
}

Promise.all(page.panels.map((panel) => panel.type !== 'row' && prepare(panel, page.range[2]))).then((prepared) =>
  createRoot(document.getElementById('page')).render(
    <data.ThemeContext.Provider value={theme}>
      <ui.GlobalStyles />
      <h4 style={{ margin: GAP }}>{page.title} (a preview on simulated data, not Grafana)</h4>
      {page.variables.map(([label, value]) => <span key={label} style={{ margin: GAP }}>{label}: <b>{value}</b></span>)}
      {page.panels.map((panel, n) => <Panel key={n} panel={panel} frames={prepared[n]} />)}
    </data.ThemeContext.Provider>
  )
);
