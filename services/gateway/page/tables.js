// The models, the summary's tiles, the waterfall of requests, and the services.

const SHOWN_REQUESTS = 12;
const PHASES = ["tokenizing", "waiting", "prefill", "decode"];
const TONES = {
  ready: "good",
  cancelled: "caution",
  silent: "caution",
  leaving: "caution",
  loading: "caution",
  unavailable: "bad",
  error: "bad",
  missing: "bad",
  refused: "bad",
};

function writeCells(row, tone, texts) {
  texts.forEach((text, i) => write(row.cells[i], text));
  $(".state", row).className = `state ${tone ?? ""}`;
}

// Models

let chosenModel = null; // whose status the next poll asks for

function drawModels({ models, model: shown }) {
  $("#models").hidden = models.length < 2;
  $("#try").hidden = models.find(({ name }) => name === shown).task !== "generate";
  fill($("#models tbody"), "#served", models, (row, { name, state, task, active, ...model }) => {
    const button = $("button", row);
    write(button, name);
    button.setAttribute("aria-pressed", name === shown);
    button.onclick = () => (chosenModel = name);
    const { weights, pages, slots } = model.bytes;
    const texts = [state, task, count(active), bytes(weights), bytes(pages), bytes(slots)];
    texts.forEach((text, i) => write(row.cells[i + 1], text));
    $(".state", row).className = `state ${TONES[state] ?? ""}`;
    row.title = model.failure ?? "";
  });
}

// Tiles

function drawTiles(status) {
  // An idle minute has no figures of its own.
  const figure = (title, key, format) => {
    const recent = status.last_minute[key];
    const value = recent ?? status.overall[key];
    if (value == null) return [title, "–", "nothing yet"];
    return [title, format(value), recent == null ? "since the start" : "in the last minute"];
  };
  const { active, ended, energy } = status;
  const tiles = [
    figure("Decode speed", "decode_tokens_per_s", (value) => `${rough(value)} tok/s`),
    figure("First token", "ttft_ms", milliseconds),
    figure("Cache share", "cache_share", (share) => `${(100 * share).toFixed(1)} %`),
    figure("Tokens per round", "tokens_per_round", rough),
    [
      "Requests",
      `${sum(Object.values(active))} active`,
      `${count(sum(Object.values(ended)))} ended, ${count(ended.error)} in error`,
    ],
  ];
  const efficiency = `${rough(status.last_minute.tokens_per_joule)} tokens per joule`;
  if (energy) tiles.push(["Power", `${rough(energy.watts)} W`, efficiency]);
  fill($("#tiles"), "#tile", tiles, (tile, [title, text, note]) => {
    const [number, unit = ""] = text.split(" ");
    write($("h2", tile), title);
    write($("b", tile), number);
    write($("span", tile), unit);
    write($(".hint", tile), note);
  });
}

// The waterfall

// Gives each request its `start` on a clock that stops while none is running. Returns the end.
function placeOnTimeline(oldestFirst) {
  let [end, skipped] = [0, -Infinity];
  for (const request of oldestFirst) {
    skipped = Math.max(skipped, -request.age_ms - end);
    request.start = -request.age_ms - skipped;
    end = Math.max(end, request.start + request.total);
  }
  return end;
}

function drawRequests(status) {
  const requests = status.requests
    .slice(0, SHOWN_REQUESTS)
    .map((request) => ({ ...request, total: sum(Object.values(request.phase_ms)) }))
    .sort((a, b) => a.age_ms - b.age_ms);
  const end = placeOnTimeline([...requests].reverse());
  const longest = Math.max(...requests.map((request) => request.total));
  $("#no-requests").hidden = requests.length > 0;
  $("#requests table").hidden = !requests.length;
  write($("#span"), `${milliseconds(end)}, with idle time left out`);
  fill($("#requests tbody"), "#request", requests, (row, request) => {
    const { outcome, phase_ms: times, prompt_tokens: prompt } = request;
    const reached = PHASES.filter((phase) => times[phase] != null);
    const tone = outcome ? TONES[outcome] : reached.at(-1);
    writeCells(row, tone, [
      `${duration(request.age_ms / 1000)} ago`,
      outcome?.replace("_", " ") ?? `${reached.at(-1)}…`,
      count(prompt || null),
      percent(times.prefill == null ? null : request.cached_tokens / prompt),
      count(request.output_tokens),
      milliseconds(times.decode == null ? null : request.total - times.decode),
      milliseconds(request.total),
    ]);
    const parts = reached.map((phase) => `${phase} ${milliseconds(times[phase])}`);
    row.title = `${request.route} ${request.id}\n${parts.join(", ")}`;
    const bar = $(".timeline div", row);
    bar.style.setProperty("--start", request.start / end);
    bar.style.setProperty("--length", request.total / end);
    bar.style.setProperty("--of-longest", request.total / longest);
    for (const phase of PHASES)
      $(`.${phase}`, bar).style.flexGrow = (100 * times[phase]) / request.total;
  });
}

// Services

function drawServices({ roles, services, cache, resumes, models, model }) {
  const rows = Object.entries(roles).flatMap(([role, { wanted, restarts }]) => {
    const own = services.filter((service) => service.role === role);
    while (own.length < wanted) own.push({ state: "missing" });
    return own.map((service, i) => ({
      ...service,
      name: own.length > 1 && service.pid ? `${role} ${service.index}` : role,
      restarts: i === 0 && role !== "gateway" ? restarts : null,
    }));
  });
  fill($("#services tbody"), "#service", rows, (row, service) => {
    writeCells(row, TONES[service.state], [
      service.name,
      service.state,
      String(service.pid ?? "–"),
      duration(service.uptime_s),
      count(service.restarts),
      bytes(service.resident_bytes),
      percent(service.cpu_load),
      percent(service.busy_share),
    ]);
    row.title = service.refused ?? "";
  });
  write($("#resumes"), resumes ? `${plural(resumes, "request")} resumed` : "");

  const { slots, disk } = cache ?? {};
  const held = models.find(({ name }) => name === model).bytes;
  const lines = [
    held.weights &&
      `Shared memory: weights ${bytes(held.weights)}, KV pages ${bytes(held.pages)}, ` +
        `state slots ${bytes(held.slots)}`,
    slots?.total &&
      `State slots: ${slots.leased} leased and ${slots.cached} cached, of ${slots.total}`,
    disk &&
      `Disk tier: ${bytes(disk.bytes)}; ${plural(disk.saved_tokens, "token")} saved, ` +
        `${count(disk.restored_tokens)} restored, ${plural(disk.errors, "error")}`,
  ];
  write($("#stores"), lines.filter(Boolean).join("\n"));
}
