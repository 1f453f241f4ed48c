"use strict";

const charts = JSON.parse(document.getElementById("charts").textContent);
const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// With more ranks than this, they run across the page instead of down it.
const MOST_ROWS = 32;
const across = charts.labels.length > MOST_ROWS;
const late = new Set(charts.late);
const rankName = (index) => (/^\d+( |$)/.test(charts.labels[index]) ? "rank " : "") + charts.labels[index];

function time(us) {
  const [scale, unit] = us < 999.5 ? [1, "us"] : us < 999500 ? [1e3, "ms"] : [1e6, "s"];
  return `${Number((us / scale).toPrecision(3))} ${unit}`;
}

// Sets a canvas up with ranks along one axis, and returns how to draw on it in either orientation.
function plot(canvas, depthIfAcross, describe) {
  const count = charts.labels.length;
  const pen = canvas.getContext("2d");
  const font = "12px system-ui, sans-serif";
  pen.font = `bold ${font}`;
  const width = canvas.clientWidth;
  const widest = Math.max(...charts.labels.map((_, index) => pen.measureText(rankName(index)).width));
  const left = across ? 64 : Math.min(widest + 12, width / 3);
  const top = across && late.size ? 20 : 6;
  const pitch = across ? (width - left - 24) / count : count > 12 ? 16 : 22;
  const depth = across ? depthIfAcross : width - left - 24;
  const bottom = top + (across ? depth : pitch * count);
  const ratio = window.devicePixelRatio;
  canvas.width = width * ratio;
  canvas.height = (bottom + 20) * ratio;
  pen.scale(ratio, ratio);
  pen.textBaseline = "middle";

  function write(text, x, y, align, isLate = false) {
    pen.font = isLate ? `bold ${font}` : font;
    pen.fillStyle = colour(isLate ? "alarm" : "quiet");
    pen.textAlign = align;
    pen.fillText(text, x, y);
  }

  const every = 2 ** Math.ceil(Math.log2(Math.max(1, (widest + 16) / pitch)));
  let freeFrom = 0;
  charts.labels.forEach((_, index) => {
    const middle = (index + 0.5) * pitch;
    if (!across) return write(rankName(index), left - 8, top + middle, "right", late.has(index));
    if (index % every === 0) write(rankName(index), left + middle, bottom + 11, "center");
    if (!late.has(index)) return;
    write("\u25be", left + middle, top - 6, "center", true);
    if (middle < freeFrom) return;
    const fits = left + middle + widest + 8 < width;
    write(rankName(index), left + middle + (fits ? 7 : -7), top - 8, fits ? "left" : "right", true);
    freeFrom = middle + widest + 16;
  });

  canvas.onmousemove = (event) => {
    const [x, y] = [event.offsetX - left, event.offsetY - top];
    const index = Math.floor((across ? x : y) / pitch);
    const share = across ? 1 - y / depth : x / depth;
    const inside = index >= 0 && index < count && share >= 0 && share < 1;
    showTip(event, inside ? `${rankName(index)}\n${describe(index, share)}` : "");
  };
  canvas.onmouseleave = (event) => showTip(event, "");

  const snap = (value) => Math.round(value * ratio) / ratio;
  return {
    depth,
    // Fills a rank's band between two shares of the other axis.
    fill(index, from, to, style) {
      const gap = pitch >= 8 ? 2 : 0;
      const [near, far] = [snap(index * pitch), snap((index + 1) * pitch)];
      const [low, high] = [snap(from * depth), snap(to * depth)];
      const thickness = Math.max(far - near - gap, 1 / ratio);
      pen.fillStyle = style;
      if (across) pen.fillRect(snap(left) + near, bottom - high, thickness, high - low);
      else pen.fillRect(snap(left) + low, top + near, high - low, thickness);
    },
    tick(share, text) {
      if (across) write(text, left - 8, bottom - share * depth, "right");
      else write(text, left + share * depth, bottom + 10, "center");
    },
  };
}

function showTip(event, text) {
  const tip = byId("tip");
  tip.textContent = text;
  tip.hidden = !text;
  tip.style.left = `${Math.min(event.clientX + 14, window.innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, window.innerHeight - tip.offsetHeight - 8)}px`;
}

// Stragglers come last, so that no neighbour covers them where ranks outnumber pixels.
const drawingOrder = () => [...charts.labels.keys(), ...late];

function drawBars() {
  const describe = (index) => charts.parts.map(([, title], part) => `${title}: ${time(charts.bars[index][part])}`).join("\n");
  const area = plot(byId("bars"), 200, describe);
  const longest = Math.max(...charts.bars.map((bar) => bar.reduce((sum, us) => sum + us))) || 1;
  const styles = charts.parts.map(([part]) => colour(part));
  for (const index of drawingOrder()) {
    let reached = 0;
    charts.bars[index].forEach((us, part) => area.fill(index, reached, (reached += us / longest), styles[part]));
  }
  const power = 10 ** Math.floor(Math.log10(longest / 2));
  const stride = [1, 2, 5, 10].map((factor) => factor * power).find((each) => longest / each <= 6);
  for (let us = 0; us <= longest; us += stride) area.tick(us / longest, us ? time(us) : "0");
}

function drawHeat() {
  const [title, rows] = charts.heat[byId("measure").selectedIndex];
  const count = charts.steps.length;
  const describe = (index, share) => {
    const step = Math.floor(share * count);
    return `step ${charts.steps[step]}\n${title}: ${rows[index][step] === null ? "no data" : time(rows[index][step])}`;
  };
  const area = plot(byId("heat"), Math.min(400, Math.max(60, 12 * count)), describe);
  const hottest = rows.flat().reduce((most, us) => Math.max(most, us), 1);
  const channels = (name) => [1, 3, 5].map((at) => parseInt(colour(name).slice(at, at + 2), 16));
  const [cool, hot] = [channels("cool"), channels("hot")];
  const gap = area.depth / count >= 8 && !across ? 2 / area.depth : 0;
  for (const index of drawingOrder()) {
    rows[index].forEach((us, step) => {
      const mixed = cool.map((level, channel) => level + ((hot[channel] - level) * us) / hottest);
      if (us !== null) area.fill(index, step / count, (step + 1) / count - gap, `rgb(${mixed})`);
    });
  }
  const every = Math.ceil((count * (across ? 24 : 80)) / area.depth);
  charts.steps.forEach((step, at) => at % every || area.tick((at + 0.5) / count, across && step.length > 4 ? step : `step ${step}`));
  byId("coolest").textContent = "0";
  byId("hottest").textContent = time(hottest);
  byId("hint").textContent = [
    title.startsWith("Waiting") ? "A straggler is the rank that waits least." : "",
    charts.stepsLeftOut ? `The last ${charts.stepsLeftOut} steps are left out.` : "",
  ].join(" ");
}

function draw() {
  if (byId("bars")) drawBars();
  if (byId("heat")) drawHeat();
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const isWords = heading.classList.contains("words");
  const order = heading.getAttribute("aria-sort");
  const sign = (order ? order === "descending" : isWords) ? 1 : -1;
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return [isWords ? cell.textContent : Number(cell.dataset.value ?? -1), row];
  });
  keyed.sort(([one], [other]) => sign * (isWords ? one.localeCompare(other) : one - other));
  body.append(...keyed.map(([, row]) => row));
  for (const each of heading.parentElement.cells) each.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

document.addEventListener("click", (event) => {
  const heading = event.target.closest(".sortable th");
  if (heading) sortBy(heading);
  else if (getSelection().isCollapsed) event.target.closest("td span")?.classList.toggle("whole");
});
if (byId("heat")) {
  byId("measure").append(...charts.heat.map(([title]) => new Option(title)));
  byId("measure").onchange = drawHeat;
}
window.addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
