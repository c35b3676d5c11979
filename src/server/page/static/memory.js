// What is in use of each budget.
import { bar, byId, element, line, show } from "./dom.js";
import { size } from "./format.js";

// `parts` are [class, name, bytes].
function gauge({ title, used, limit, parts }) {
  const named = parts.filter(([, name, bytes]) => name && bytes > 0);
  return element("div.gauge",
    line(element("b", title), `${size(used)} of ${size(limit)}`),
    bar(parts.map(([kind, , bytes]) => [kind, bytes]), Math.max(used, limit)),
    element("p.legend",
      named.map(([kind, name, bytes]) => element("span", element(`i.${kind}`), `${name} ${size(bytes)}`))));
}

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

// Each part of each loaded model, with the share of its model's cache that can lie there.
const shares = (models) => models.flatMap(({ plan, cache }) =>
  plan.parts.map((part) => ({ ...part, usage: cache, share: plan.cache ? part.cache / plan.cache : 0 })));

const modelParts = (here) => [
  ["reply", "weights", sum(here, (part) => part.weights + part.drafter + part.scorer + part.tower + part.expert_cache)],
  ["computed", "running", sum(here, ({ usage, share }) => share * usage.held)],
  ["reused", "cache", sum(here, ({ usage, share }) => share * Math.max(usage.used - usage.held, 0))],
];

const bytesOf = (parts) => sum(parts, ([, , bytes]) => bytes);

function gpuGauge(title, limit, here) {
  const parts = [...modelParts(here), ["other", "scratch", sum(here, (part) => part.scratch)]];
  return { title, used: bytesOf(parts), limit, parts };
}

function gpuGauges(memory, parts) {
  const names = [...new Set(parts.map((part) => part.device))].sort();
  if (!names.length) return memory.device ? [gpuGauge("GPU", memory.device.limit, [])] : [];
  return names.map((name) => {
    const here = parts.filter((part) => part.device === name);
    return gpuGauge(names.length > 1 ? `GPU ${name}` : "GPU", here[0].limit, here);
  });
}

function gauges({ memory, disk }) {
  const parts = shares(memory.models);
  const host = modelParts(parts.filter((part) => part.device === "cpu"));
  host.push(["reply", "for the GPU", sum(memory.models, ({ plan }) => (plan.on_device ? plan.for_devices : 0))]);
  host.push(["reused", "from the GPU", sum(memory.models, ({ cache }) => cache.ram)]);
  host.push(["other", "other", Math.max(memory.resident - bytesOf(host), 0)]);
  return [
    ...gpuGauges(memory, parts.filter((part) => part.device !== "cpu")),
    { title: "RAM", used: memory.resident, limit: memory.limit, parts: host },
    disk && { title: "Disk cache", used: disk.used, limit: disk.cap, parts: [["reused", "", disk.used]] },
  ].filter(Boolean);
}

export function showMemory(status) {
  const note = () => element("p.muted", "Only the server's owner sees its memory.");
  show(byId("memory"), status.memory && gauges(status), (data) => data?.map(gauge) ?? note());
}
