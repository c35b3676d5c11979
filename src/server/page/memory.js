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

function modelParts(models) {
  const total = (value) => models.reduce((sum, model) => sum + value(model), 0);
  return [
    ["reply", "weights", total(({ plan }) => plan.weights + plan.drafter)],
    ["computed", "running", total(({ cache }) => cache.held)],
    ["reused", "cache", total(({ cache }) => Math.max(cache.used - cache.held, 0))],
  ];
}

const bytesOf = (parts) => parts.reduce((sum, [, , bytes]) => sum + bytes, 0);

function gauges({ memory, disk }) {
  const onDevice = memory.models.filter(({ plan }) => plan.on_device);
  const host = modelParts(memory.models.filter(({ plan }) => !plan.on_device));
  host.push(["reused", "from the GPU", onDevice.reduce((sum, { cache }) => sum + cache.ram, 0)]);
  host.push(["other", "other", Math.max(memory.resident - bytesOf(host), 0)]);
  const device = modelParts(onDevice);
  device.push(["other", "scratch", onDevice.reduce((sum, { plan }) => sum + plan.scratch, 0)]);
  return [
    memory.device && { title: "GPU", used: bytesOf(device), limit: memory.device.limit, parts: device },
    { title: "RAM", used: memory.resident, limit: memory.limit, parts: host },
    disk && { title: "Disk cache", used: disk.used, limit: disk.cap, parts: [["reused", "", disk.used]] },
  ].filter(Boolean);
}

export const showMemory = (status) => show(byId("memory"), gauges(status), (data) => data.map(gauge));
