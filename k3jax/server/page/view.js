// Draws the conversation. What a user, a tool or the model wrote reaches the page only as text.
export const $ = (id) => document.getElementById(id);

export function add(parent, kind, text = "") {
  const node = Object.assign(document.createElement("div"), { className: kind, dir: "auto" });
  node.textContent = text;
  parent.append(node);
  return node;
}

export function picture(url) {
  return Object.assign(new Image(), { src: url, alt: "An image of yours" });
}

export function scrollToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
}

const isAtEnd = (height) => $("log").scrollHeight - $("log").scrollTop - height < 8;

// Makes a change. The log follows its end only for a reader who was there already.
export function following(change) {
  const wasAtEnd = isAtEnd($("log").clientHeight);
  change();
  if (wasAtEnd) scrollToEnd();
}

// Likewise when it shrinks, as it does when Settings or a phone's keyboard opens.
let lastHeight = 0;
new ResizeObserver(() => {
  if (isAtEnd(lastHeight)) scrollToEnd();
  lastHeight = $("log").clientHeight;
}).observe($("log"));

export function showError(text) {
  add($("log"), "error", text).role = "alert";
}

export function clearErrors() {
  for (const node of $("log").querySelectorAll(".error")) node.remove();
}

// A reply, which `update` brings up to date as it grows. Text is only ever appended, so a reader's
// selection stays.
export function drawReply(turn) {
  const box = add($("log"), "assistant");
  const [reasoning, content, calls, note] = ["reasoning", "content", "calls", ""].map((kind) =>
    add(box, kind),
  );
  const extend = (node, text) => {
    if (text.length > node.textContent.length) node.append(text.slice(node.textContent.length));
  };
  const isSilent = () => !(turn.reasoning_content || turn.content || turn.tool_calls.length);
  function update(isLive) {
    extend(reasoning, turn.reasoning_content);
    extend(content, turn.content);
    turn.tool_calls.forEach(({ function: call }, index) => {
      extend(calls.children[index] ?? add(calls, "call"), `${call.name} ${call.arguments}`);
    });
    if (turn.usage) [note.className, note.textContent] = ["usage", turn.usage];
    else if (!isLive) [note.className, note.textContent] = ["stopped", "Stopped before its end."];
    else [note.className, note.textContent] = isSilent() ? ["waiting", "Waiting for the model…"] : ["", ""];
  }
  update(false);
  return { box, update, isSilent };
}

export function draw(turn) {
  if (turn.role === "assistant") return drawReply(turn).box;
  if (turn.skipped) return add($("log"), "skipped", `You skipped the call of ${turn.skipped}.`);
  const node = add($("log"), turn.role, turn.text);
  node.prepend(...turn.images.map(picture));
  return node;
}
