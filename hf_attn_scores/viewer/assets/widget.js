// Puts the page in a frame, and carries its requests to the kernel and the replies back.
function render({ model, el }) {
  const frame = el.appendChild(document.createElement("iframe")), view = Math.random(); // a widget may be shown twice
  for (const [name, value] of Object.entries(model.get("frame"))) frame.setAttribute(name, value);
  el.appendChild(document.createElement("style")).textContent = `.${model.get("still")} { display: none; }`;

  function forward({ source, data }) {
    if (source !== frame.contentWindow) return;
    try {
      model.send({ id: [view, data.id], request: data.request });
    } catch {
      deliver({ id: [view, data.id], error: "the kernel has gone. Run this cell again" });
    }
  }

  function deliver({ id, error }, [bytes] = []) {
    const content = bytes?.buffer.slice(bytes.byteOffset, bytes.byteOffset + bytes.byteLength);
    if (id[0] === view) frame.contentWindow?.postMessage({ id: id[1], error, content }, "*");
  }

  addEventListener("message", forward);
  model.on("msg:custom", deliver);
  return () => {
    removeEventListener("message", forward);
    model.off("msg:custom", deliver);
  };
}

export default { render };
