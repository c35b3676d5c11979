// What to give each client, with this server's address and one of its models filled in.
import { call, usesKey } from "./api.js";
import { byId, element, setChoices, show } from "./dom.js";
import { codeBlock } from "./markdown.js";

const shell = (text) => (/^[\w./:@=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const quoted = JSON.stringify; // which is also a string of Python and of YAML
const seenFromDocker = (url) => url.replace(/\/\/(127\.0\.0\.1|localhost|\[::1])/, "//host.docker.internal");

const launch = (client) => ({ url, model }) => [
  "In your project's folder. Your own configuration files are not changed.",
  "bash", `hearth launch ${client} --url ${shell(url)} --model ${shell(model)}`];

// Each gives a note, a language and the text. The key itself is never shown.
const CLIENTS = {
  "Claude Code": launch("claude"),
  Codex: launch("codex"),
  OpenCode: launch("opencode"),
  pi: launch("pi"),
  "Qwen Code": launch("qwen"),
  aider: ({ url, model, key }) => ["In your project's folder.", "bash",
    `OPENAI_API_BASE=${shell(`${url}/v1`)} OPENAI_API_KEY=${key} \\\n  aider --model ${shell(`openai/${model}`)}`],
  Continue: ({ url, model, key, context, sees }) => ["In ~/.continue/config.yaml.", "yaml", `name: Hearth
version: 1.0.0
schema: v1
models:
  - name: Hearth
    provider: openai
    model: ${quoted(model)}
    apiBase: ${quoted(`${url}/v1`)}
    apiKey: ${key}
    capabilities: [tool_use${sees ? ", image_input" : ""}]
    defaultCompletionOptions:
      contextLength: ${context}`],
  Cline: ({ url, model, key, context }) => ["In its settings.", "", `API provider    OpenAI Compatible
Base URL        ${url}/v1
API key         ${key}
Model ID        ${model}
Context window  ${context}`],
  Zed: ({ url }) => ["In its settings.json. It finds the models by itself.", "json",
    quoted({ language_models: { ollama: { api_url: url } } }, null, 2)],
  "Open WebUI": ({ url }) => [
    "A container cannot reach the host's loopback, so serve with --host 0.0.0.0 --allow-host host.docker.internal " +
      "and an API key. Then open http://localhost:3000.",
    "bash", `docker run -d -p 3000:8080 --add-host=host.docker.internal:host-gateway \\
  -v open-webui:/app/backend/data -e OPENAI_API_KEY=YOUR_KEY \\
  -e OPENAI_API_BASE_URL=${shell(`${seenFromDocker(url)}/v1`)} \\
  ghcr.io/open-webui/open-webui:main`],
  "OpenAI SDK": ({ url, model, key }) => ["Chat Completions and Responses both work.", "python",
    `from openai import OpenAI

client = OpenAI(base_url=${quoted(`${url}/v1`)}, api_key="${key}")
reply = client.responses.create(model=${quoted(model)}, input="Hello")
print(reply.output_text)`],
  "Anthropic SDK": ({ url, model, key }) => ["Through the Messages API.", "python", `from anthropic import Anthropic

client = Anthropic(base_url=${quoted(url)}, api_key="${key}")
messages = [{"role": "user", "content": "Hello"}]
reply = client.messages.create(model=${quoted(model)}, max_tokens=4096, messages=messages)
print(reply.content[-1].text)`],
  curl: ({ url, model, key }) => ["Any other OpenAI client takes the same address, up to /v1.", "bash",
    `curl ${shell(`${url}/v1/chat/completions`)} -H 'Authorization: Bearer ${key}' \\
  -d ${shell(quoted({ model, messages: [{ role: "user", content: "Hello" }] }))}`],
};

const modelChoice = byId("connect-model"), clientChoice = byId("connect-clients");
let models = [];

function showSnippet() {
  const model = models.find(({ id }) => id === modelChoice.value);
  const server = {
    url: new URL(".", location.href).href.slice(0, -1),
    model: model?.id ?? "MODEL",
    context: model?.max_model_len ?? 65536,
    sees: model?.architecture?.input_modalities.includes("image"),
    key: usesKey() ? "YOUR_KEY" : "none",
  };
  show(byId("snippet"), CLIENTS[clientChoice.elements.client.value](server), ([note, language, text]) => [
    element("p.muted", note),
    codeBlock(text, language),
    usesKey() && element("p.muted", "This server needs its API key. hearth launch reads it from $HEARTH_API_KEY."),
  ]);
}

export async function openConnect() {
  models = (await call("v1/models").catch(() => null))?.data.filter(({ purpose }) => purpose === "chat") ?? models;
  setChoices(modelChoice, models.map(({ id }) => [id, id]));
  showSnippet();
}

clientChoice.append(...Object.keys(CLIENTS).map((name, index) => element("label",
  Object.assign(element("input.unseen"), { type: "radio", name: "client", value: name, checked: !index }), name)));
clientChoice.addEventListener("change", showSnippet);
modelChoice.addEventListener("change", showSnippet);
