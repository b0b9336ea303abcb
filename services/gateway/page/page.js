// Draws GET /status once a second, and asks for the key if the server wants one. page.html joins
// the scripts into one module.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;

function showState(text, tone, notice = "") {
  write($("#state"), text);
  $("#state").className = `pill ${tone}`;
  write($("#notice"), notice);
  $("#notice").hidden = !notice;
}

function draw(status) {
  if (status.status === "ok") showState("Ready", "good");
  else showState(status.status === "degraded" ? "Degraded" : "Not ready", "caution", status.detail);
  write($("#model"), status.model);
  const facts = [
    status.backend,
    status.context && `${count(status.context)}-token context`,
    `version ${status.version}`,
    `up ${duration(status.uptime_s)}`,
  ];
  write($("#facts"), facts.filter(Boolean).join(" · "));
  drawModels(status);
  drawTiles(status);
  drawPlots(status);
  drawRequests(status);
  drawServices(status);
}

// A browser may deny all storage. The key then lasts until the page is loaded again.
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = stored((storage) => storage.getItem("key"));

function setKey(text) {
  key = text;
  stored((storage) => (text ? storage.setItem("key", text) : storage.removeItem("key")));
}

// Paths are relative, for a proxy that serves this under a prefix. A header takes bytes.
// X-Coppice-Page tells the server that this is its own page, though a proxy has changed Host.
function call(path, options) {
  const headers = { "Content-Type": "application/json", "X-Coppice-Page": "1" };
  const keyBytes = new TextEncoder().encode(key ?? "");
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...keyBytes)}`;
  return fetch(path, { ...options, headers, redirect: "error" });
}

function askForKey() {
  write($("#refusal"), key ? "That key was refused." : "");
  setKey(null);
  showState("Locked", "");
  for (const id of ["#model", "#facts"]) write($(id), "");
  $("main").hidden = $("#forget").hidden = true;
  $("#lock").hidden = false;
  $("#key").focus();
}

// Undefined if the server wants a key, and null if it doesn't answer.
async function fetchStatus() {
  const query = chosenModel === null ? "" : `?model=${encodeURIComponent(chosenModel)}`;
  try {
    const response = await call(`status${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.status === 401) return undefined;
    if (response.status === 400) chosenModel = null; // another server is at this address now
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

async function poll() {
  if (document.hidden) return document.addEventListener("visibilitychange", poll, { once: true });
  const status = await fetchStatus();
  if (status === undefined) return askForKey();
  setTimeout(poll, POLL_MS);
  $("main").classList.toggle("stale", !status);
  if (!status) return showState("No answer", "bad", "The server does not answer. Trying again…");
  draw(status);
  $("main").hidden = false;
  $("#forget").hidden = !key;
}

$("#lock").onsubmit = (event) => {
  event.preventDefault();
  setKey($("#key").value);
  $("#key").value = "";
  $("#lock").hidden = true;
  poll();
};

$("#forget").onclick = () => {
  setKey(null);
  location.reload();
};

poll();
