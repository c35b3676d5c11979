// The images that go with the message being written.
import { action, byId, element } from "./dom.js";
import { size } from "./format.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const IMAGES_MAX = 8, IMAGE_BYTES_MAX = 32 << 20;
const picker = byId("chat-files");
let images = [];

export const thumbnail = ({ name, url }) =>
  Object.assign(element("img.thumbnail"), { src: url, alt: name, title: name });

function setImages(chosen) {
  images = chosen;
  byId("attachments").replaceChildren(...images.map((image) => element("span", thumbnail(image),
    action("×", () => setImages(images.filter((other) => other !== image)), `Remove ${image.name}`))));
}

export const hasImages = () => images.length > 0;

export function takeImages() {
  const taken = images;
  setImages([]);
  return taken;
}

const readAsUrl = (file) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result);
  reader.onerror = () => reject(new Error("it cannot be read"));
  reader.readAsDataURL(file);
});

async function attach(files) {
  const problems = [];
  for (const file of files) {
    try {
      if (!TYPES.includes(file.type)) throw new Error("it is no PNG, JPEG, WebP or GIF image");
      if (file.size > IMAGE_BYTES_MAX) throw new Error(`it is over ${size(IMAGE_BYTES_MAX)}`);
      if (images.length >= IMAGES_MAX) throw new Error(`a message takes ${IMAGES_MAX} images at most`);
      const url = await readAsUrl(file);
      setImages([...images, { name: file.name, url }]);
    } catch (error) {
      problems.push(`${file.name} was not attached: ${error.message}.`);
    }
  }
  byId("chat-problem").textContent = problems.join(" ");
}

function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  attach([...files]);
}

picker.accept = TYPES.join(",");
picker.addEventListener("change", () => {
  attach([...picker.files]);
  picker.value = "";
});
byId("chat-attach").addEventListener("click", () => picker.click());

// A spreadsheet's cells are copied both as text and as a picture, and the text is what is meant.
byId("composer").addEventListener("paste", (event) =>
  event.clipboardData.types.includes("text/rtf") || takeFiles(event, event.clipboardData));
byId("conversation").addEventListener("dragover", (event) => event.preventDefault());
byId("conversation").addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
