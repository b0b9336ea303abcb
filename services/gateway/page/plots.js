// The plots, each in a box of WIDTH by HEIGHT. A series is a name, a tone of page.css, and a value
// for each second, oldest first.

const [WIDTH, HEIGHT] = [300, 100];
const SMOOTHING_SECONDS = 3;

function plotsOf({ history, cache, energy }) {
  const upTo = (i, values) => sum(values.slice(Math.max(i + 1 - SMOOTHING_SECONDS, 0), i + 1));
  const speed = history.ms.map(
    (_, i) => (1000 * upTo(i, history.output_tokens)) / upTo(i, history.ms),
  );
  const computed = history.prompt_tokens.map((tokens, i) => tokens - history.cached_tokens[i]);
  const plots = [
    { title: "Total output", series: [["tok/s", "decode", speed]], format: rough },
    {
      title: "Prompt tokens",
      series: [
        ["cached", "decode", history.cached_tokens],
        ["computed", "prefill", computed],
      ],
      format: compact,
      asBars: true,
    },
    {
      title: cache ? `KV pages, of ${count(cache.pages.total)}` : "KV pages",
      series: [
        ["cached", "decode", history.cached_pages],
        ["leased", "prefill", history.leased_pages],
      ],
      format: count,
    },
  ];
  if (energy) {
    const watts = history.milliwatts.map((value) => (value == null ? null : value / 1000));
    const series = [["W", "waiting", watts]];
    plots.push({ title: "Power", series, format: rough, source: energy.source });
  }
  return plots;
}

// The least round number that is no less than `value`, and whose half is round too.
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 2)));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= Math.max(value, 2));
}

function svgPath(className, data) {
  const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
  path.setAttribute("class", className);
  path.setAttribute("d", data);
  return path;
}

// Sums of `size` values. `ticks` numbers the last value, and keeps each sum's bounds still.
function binned(values, size, ticks) {
  const bins = [];
  for (let end = values.length + size - 1 - (ticks % size); end > 0; end -= size)
    bins.unshift(sum(values.slice(Math.max(end - size, 0), end)));
  return bins;
}

function drawPlot(figure, plot, ticks) {
  const length = plot.series[0][2].length;
  const span = [60, 120, 300].find((seconds) => seconds >= length);
  const size = plot.asBars ? span / 30 : 1;
  const step = plot.asBars ? (WIDTH * size) / span : WIDTH / (span - 1);
  const columns = plot.series.map(([, , values]) =>
    plot.asBars ? binned(values, size, ticks).slice(-span / size) : values,
  );
  const points = columns[0].length;
  const stacked = (layers) =>
    columns[0].map((_, i) => sum(columns.slice(0, layers).map((c) => c[i] ?? 0)));
  const top = ceiling(Math.max(...stacked(columns.length), 0));
  const x = (i) => WIDTH - step * (points - i - (plot.asBars ? 0.5 : 1));
  const y = (value) => HEIGHT * (1 - value / top);

  const paths = plot.series.map(([, tone], layer) => {
    const [low, high] = [stacked(layer), stacked(layer + 1)];
    const shown = [...high.keys()].filter((i) => columns[layer][i] != null);
    if (plot.asBars) {
      const bar = (i) =>
        `M${x(i) - 0.38 * step} ${y(low[i])}V${y(high[i])}h${0.76 * step}V${y(low[i])}z`;
      return [svgPath(`bars ${tone}`, shown.map(bar).join(""))];
    }
    if (!shown.length) return [];
    const line = (values) => shown.map((i) => `${x(i)} ${y(values[i])}`);
    return [
      svgPath(`area ${tone}`, `M${[...line(high), ...line(low).reverse()].join("L")}z`),
      svgPath(`edge ${tone}`, `M${line(high).join("L")}`),
    ];
  });
  $("g", figure).replaceChildren(...paths.reverse().flat());
  $("svg", figure).setAttribute("aria-label", plot.title);
  write($("h2", figure), plot.title);
  figure.title = plot.source ?? "";
  const [high, middle] = $(".levels", figure).children;
  write(high, compact(top));
  write(middle, compact(top / 2));

  // The legend has the values under the pointer, or else the latest, or the bars' sums.
  const describe = () => {
    const back = Math.round((WIDTH - figure.pointerX) / step - (plot.asBars ? 0.5 : 0));
    const at = points - 1 - back;
    const isPointed = at >= 0 && at < points;
    const entries = plot.series.map(([name, tone], layer) => {
      const values = columns[layer];
      const value = isPointed ? values[at] : plot.asBars ? sum(values) : values.at(-1);
      const entry = document.createElement("span");
      entry.className = tone;
      entry.textContent = `${plot.format(value)} ${name}`;
      return entry;
    });
    $(".legend", figure).replaceChildren(...entries);
    $(".cursor", figure).setAttribute("d", isPointed ? `M${x(at)} 0V${HEIGHT}` : "");
    const [left, right] = $(".times", figure).children;
    write(left, `${span / 60} min ago`);
    write(right, isPointed ? `at ${back * size} s ago` : "now");
  };
  describe();
  figure.onpointermove = figure.onpointerleave = (event) => {
    const box = $("svg", figure).getBoundingClientRect();
    const share = event.type === "pointermove" ? (event.clientX - box.left) / box.width : NaN;
    figure.pointerX = WIDTH * share;
    describe();
  };
}

function drawPlots(status) {
  const { ticks } = status.history;
  fill($("#plots"), "#plot", plotsOf(status), (figure, plot) => drawPlot(figure, plot, ticks));
}
