// A conversation over /v1/chat/completions. It lives as long as the page.
import { events, request } from "./api.js";
import { byId, element, setChoices } from "./dom.js";
import { count, joined, rate } from "./format.js";

const list = byId("messages");
const composer = byId("composer");
const input = composer.elements.text;
const button = composer.querySelector("button");
const FOLLOW_PIXELS = 120;

const newChat = () => ({ messages: [], session: crypto.getRandomValues(new Uint32Array(4)).join("-") });
let chat = newChat();
let running = null; // the AbortController of the reply being written

// Fenced code becomes a block, and the rest stays as it was written.
const blocks = (text) => text.split(/^```.*$/m).map((part, index) =>
  part.trim() && element(index % 2 ? "pre" : "p", part.replace(/^\n+|\n+$/g, "")));

function following(change) {
  const page = document.documentElement;
  const wasAtEnd = page.scrollHeight - page.scrollTop - page.clientHeight < FOLLOW_PIXELS;
  change();
  if (wasAtEnd && list.offsetParent) page.scrollTop = page.scrollHeight;
}

function addReplyView() {
  const reasoning = element("p");
  const details = element("details", element("summary", "Reasoning"), reasoning);
  details.hidden = details.open = true;
  const view = { details, reasoning, answer: element("div.answer"), note: element("p.muted", "Waiting…") };
  list.append(element("div.message.assistant", details, view.answer, view.note));
  return view;
}

function takeChunk(chunk, reply, view) {
  if (chunk.error) throw new Error(chunk.error.message);
  const { delta = {} } = chunk.choices?.[0] ?? {};
  const { prompt_progress: progress, usage, timings } = chunk;
  if (progress) view.note.textContent = `Reading ${count(progress.processed)} of ${count(progress.total)} tokens…`;
  if (delta.reasoning_content || delta.content) view.note.textContent = "";
  if (delta.reasoning_content) {
    reply.reasoning_content += delta.reasoning_content;
    view.reasoning.append(delta.reasoning_content);
    view.details.hidden = false;
  }
  if (delta.content) {
    if (!reply.content) view.details.open = false;
    reply.content += delta.content;
    view.answer.replaceChildren(...blocks(reply.content).filter(Boolean));
  }
  if (usage) {
    view.note.textContent = joined(
      `${count(usage.completion_tokens)} tokens`,
      timings?.predicted_per_second && `${rate(timings.predicted_per_second)} tokens/s`,
      `${count(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens)} reused`);
  }
}

async function send(text) {
  const { messages, session } = chat;
  const question = { role: "user", content: text };
  // Reasoning goes back with the reply, so that the next turn finds all of it cached.
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  list.append(element("div.message.user", element("p", text)));
  const view = addReplyView();
  document.documentElement.scrollTop = document.documentElement.scrollHeight;
  const body = {
    model: byId("chat-model").value,
    messages: [...messages, question],
    stream: true,
    stream_options: { include_usage: true },
    return_progress: true,
    ...(!byId("chat-thinks").checked && { reasoning_effort: "none" }),
  };
  running = new AbortController();
  button.textContent = "Stop";
  try {
    const options = { signal: running.signal, headers: { "X-Session-Id": session } };
    for await (const chunk of events(await request("v1/chat/completions", body, options))) {
      following(() => takeChunk(chunk, reply, view));
    }
  } catch (error) {
    view.note.textContent = running.signal.aborted ? "Stopped." : error.message;
    if (!running.signal.aborted) view.note.className = "problem";
  }
  if (reply.content || reply.reasoning_content) messages.push(question, reply);
  else if (chat.session === session) input.value ||= text;
  running = null;
  button.textContent = "Send";
}

export function showChatModels({ models }) {
  const preferred = [...models].sort((a, b) => b.default - a.default);
  setChoices(byId("chat-model"), preferred.map(({ id }) => [id, id]));
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = input.value;
  if (running) {
    running.abort();
  } else if (text.trim()) {
    input.value = "";
    send(text);
  }
});

input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) composer.requestSubmit();
});

byId("chat-clear").addEventListener("click", () => {
  running?.abort();
  chat = newChat();
  list.replaceChildren();
  input.focus();
});
