// The box for trying a prompt.

const REPLY_TOKENS = 1024;

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

function showDelta({ reasoning_content: reasoning, content }) {
  const reply = $("#reply");
  const wasAtEnd = reply.scrollHeight - reply.scrollTop - reply.clientHeight < 8;
  if (reasoning) $("#reasoning").append(reasoning);
  if (content) $("#content").append(content);
  if (reasoning || content) reply.hidden = false;
  if (wasAtEnd) reply.scrollTop = reply.scrollHeight;
}

function describeReply({ usage, timings }, finish) {
  const speed = (1000 * (timings.predicted_n - 1)) / timings.predicted_ms;
  const parts = [
    plural(usage.completion_tokens, "token") + (finish === "length" ? " (the limit)" : ""),
    Number.isFinite(speed) && `${rough(speed)} tok/s`,
    `prefill ${milliseconds(timings.prompt_ms)}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

async function streamReply(prompt, signal) {
  const body = JSON.stringify({
    model: $("#model").textContent,
    messages: [{ role: "user", content: prompt }],
    max_tokens: REPLY_TOKENS,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `HTTP status ${response.status}`);
  }
  let finish;
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    showDelta(chunk.choices[0]?.delta ?? {});
    finish ??= chunk.choices[0]?.finish_reason;
    if (chunk.usage) write($("#timings"), describeReply(chunk, finish));
  }
}

$("#try").onsubmit = async (event) => {
  event.preventDefault();
  if ($("#send").hidden) return;
  const stop = new AbortController();
  $("#stop").onclick = () => stop.abort();
  for (const id of ["#reasoning", "#content", "#failure"]) write($(id), "");
  write($("#timings"), "Generating…");
  [$("#send").hidden, $("#stop").hidden, $("#reply").hidden] = [true, false, true];
  try {
    await streamReply($("#prompt").value, stop.signal);
  } catch (error) {
    write($("#timings"), stop.signal.aborted ? "Stopped." : "");
    if (!stop.signal.aborted) write($("#failure"), error.message);
  }
  [$("#send").hidden, $("#stop").hidden] = [false, true];
};

$("#prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#try").requestSubmit();
};
