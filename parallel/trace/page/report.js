// The findings and the tables, and then the figures that apply to this trace.
'use strict';

function showFindings() {
  document.getElementById('notes').append(...trace.notes.map(note => make('p', {}, note)));
  const cards = trace.findings.map(([, title, evidence, remedy]) => make(
      'section', {class: 'finding'}, make('h2', {}, title), make('p', {}, evidence),
      make('p', {}, make('strong', {}, 'Remedy: '), remedy)));
  if (!cards.length) cards.push(make('section', {class: 'finding none'}, make('h2', {}, 'No findings')));
  document.getElementById('findings').append(...cards);
}

function showTables() {
  const [begin, end, steps] = trace.window, header = ['', ...devices.map(device => device.label)];
  const rows = (names, color, value, text) => names.flatMap((name, i) => {
    const values = devices.map(device => value(device, i));
    return values.some(Boolean) ? [[swatch(color(name, i), name), ...values.map(one => one ? text(one) : '–')]] : [];
  });
  show('time', table(header, [
    ...rows(trace.phase_names, name => phaseColors[name], (device, i) => device.time[i] / steps, timeText),
    ['busy computing', ...devices.map(device => `${Math.round(100 * device.busy / (end - begin || 1))}%`)],
  ]));
  show('peak', table(header, [
    ...rows(trace.role_names, (name, i) => roleColors[i], (device, i) => device.atPeak[i], sizeText),
    ['in all', ...devices.map(device => sizeText(device.peak))],
  ]));
}

function showTraffic() {
  if (!trace.traffic.length) return;
  const matrix = table(['from \\ to', ...devices.map(device => device.label)],
                       devices.map(device => [device.label, ...devices.map(() => '–')]));
  const most = largest(trace.traffic, ([, , size]) => size);
  for (const [from, to, size, copies] of trace.traffic) {
    const cell = matrix.rows[from + 1].cells[to + 1];
    cell.textContent = sizeText(size);
    cell.title = `${size} bytes in ${copies} copies`;
    cell.style.background = `color-mix(in srgb, var(--orange) ${5 + 40 * size / most}%, transparent)`;
  }
  show('traffic', matrix);
}

showFindings();
showTables();
showTraffic();
showBuckets();
showRing();
showPipeline();
showGraph();
drawCharts();
