// The conversation, and what the user can do with it. It is kept for as long as the tab is open.
import { chunksOf, request } from "./api.js";
import { $, clearErrors, draw, drawReply, following, picture, scrollToEnd, showError } from "./view.js";

// The fields whose values outlast a reload. The API key is not stored.
const KEPT = ["input", "result", "effort", "temperature", "limit", "choice", "system", "tools"];
let turns = []; // Questions, replies, and calls' results.
let attached = []; // The data URLs of the images that go with the next message.
let stopper = null; // There is one while a reply comes.
let context = null; // The model's, in tokens.

function save() {
  const fields = Object.fromEntries(KEPT.map((id) => [id, $(id).value]));
  try {
    sessionStorage.setItem("chat", JSON.stringify({ turns, attached, fields }));
    $("unsaved").hidden = true;
  } catch {
    $("unsaved").hidden = false;
  }
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem("chat"));
  if (!saved) return;
  ({ turns, attached } = saved);
  for (const id of KEPT) $(id).value = saved.fields[id];
  turns.forEach(draw);
}

function isWhole(call) {
  try {
    return Boolean(JSON.parse(call.function.arguments));
  } catch {
    return false;
  }
}

// The last reply's calls that have been neither answered nor skipped.
function openCalls() {
  const last = turns.findLastIndex((turn) => turn.role !== "tool");
  if (stopper || turns[last]?.role !== "assistant") return [];
  return turns[last].tool_calls.filter(isWhole).slice(turns.length - last - 1);
}

function asMessages({ role, text, images, ...turn }) {
  if (role === "assistant") {
    const { reasoning_content, content } = turn;
    const tool_calls = turn.tool_calls.filter(isWhole);
    const isEmpty = !(reasoning_content || content || tool_calls.length);
    return isEmpty ? [] : [{ role, reasoning_content, content, tool_calls }];
  }
  if (turn.skipped) return [];
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = parts.length ? [...parts, { type: "text", text }] : text;
  return [{ role, content, tool_call_id: turn.callId }];
}

function requestBody() {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  let tools;
  try {
    tools = JSON.parse($("tools").value.trim() || "null");
  } catch (error) {
    throw new Error(`The tools under Settings are not valid JSON: ${error.message}`);
  }
  return JSON.stringify({
    messages: [...system, ...turns.flatMap(asMessages)],
    tools,
    tool_choice: $("choice").value,
    reasoning_effort: $("effort").value || null,
    temperature: number("temperature"),
    max_tokens: number("limit"),
    stream: true,
  });
}

function describe({ usage, finish_reason }) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const cut = finish_reason === "length" ? " · cut off at the limit" : "";
  return `${usage.prompt_tokens} prompt tokens, ${cached} cached · ${usage.completion_tokens} new${cut}`;
}

function take(reply, choice) {
  reply.reasoning_content += choice.delta.reasoning_content ?? "";
  reply.content += choice.delta.content ?? "";
  for (const { index, id, function: piece } of choice.delta.tool_calls ?? []) {
    if (id) reply.tool_calls[index] = { id, type: "function", function: { ...piece } };
    else reply.tool_calls[index].function.arguments += piece.arguments;
  }
  if (choice.usage) reply.usage = describe(choice);
}

// The server's own advice is for programs.
function advice(error) {
  if (error.status === 401) return "This server needs its API key. Type it in, then send again.";
  if (error.code !== "context_length_exceeded") return error.message;
  const size = context ? ` of ${context.toLocaleString("en")} tokens` : "";
  const ways = ["Shorten your message"];
  if ($("limit").value) ways.push("lower Most tokens under Settings");
  if (turns.length) ways.push("press New chat, which keeps what you have typed");
  return `This does not fit in the model's context${size}. ${ways.join(", or ")}.`;
}

// Puts a turn back into its field, ahead of whatever has been typed there since.
function handBack(turn) {
  if (turn.skipped) return;
  const field = $(turn.role === "tool" ? "result" : "input");
  field.value = [turn.text, field.value].filter(Boolean).join("\n");
  attached.unshift(...turn.images);
}

// `sent` are the nodes of the turns that this is a reply to, which are the last.
async function askForReply(sent) {
  const reply = { role: "assistant", reasoning_content: "", content: "", tool_calls: [] };
  const conversation = turns; // "New chat" may replace it meanwhile.
  const { box, update, isSilent } = drawReply(reply);
  turns.push(reply);
  stopper = new AbortController();
  update(true);
  showState();
  scrollToEnd();
  let failure = null;
  // Drawing lays out the whole reply. Done for each token, a fast stream would freeze the page.
  let frame = 0;
  const redraw = () => {
    frame = 0;
    following(() => update(true));
  };
  try {
    const options = { method: "POST", body: requestBody(), signal: stopper.signal };
    for await (const chunk of chunksOf(await api("chat/completions", options))) {
      take(reply, chunk.choices[0]);
      frame ||= requestAnimationFrame(redraw);
    }
  } catch (error) {
    if (error.name !== "AbortError") failure = error;
  }
  cancelAnimationFrame(frame);
  stopper = null;
  following(() => {
    update(false);
    if (failure && conversation === turns) {
      // What has come of a reply stays, and its question with it.
      if (isSilent()) {
        turns.splice(-sent.length - 1).slice(0, -1).forEach(handBack);
        for (const node of [...sent, box]) node.remove();
      } else if (!$("input").value && turns.at(-2).role === "user") {
        handBack(turns.at(-2));
      }
      showError(advice(failure));
    }
    showState();
  });
  if (failure) scrollToEnd();
  else $("result").value = "";
}

function push(turn) {
  clearErrors();
  turns.push(turn);
  return draw(turn);
}

const skipping = (call) => ({ role: "tool", skipped: call.function.name });

function ask() {
  const text = $("input").value;
  if (stopper || !(text.trim() || attached.length)) return;
  const skipped = openCalls().map(skipping).map(push);
  $("input").value = "";
  askForReply([...skipped, push({ role: "user", text, images: attached.splice(0) })]);
}

function settleCall(isSkipped) {
  const [call, ...rest] = openCalls();
  if (!call) return;
  const result = () => ({ text: $("result").value, images: attached.splice(0) });
  const node = push(isSkipped ? skipping(call) : { role: "tool", callId: call.id, ...result() });
  $("result").value = "";
  const results = turns.slice(turns.findLastIndex((turn) => turn.role !== "tool") + 1);
  if (!rest.length) $("input").focus();
  if (!rest.length && results.some((turn) => !turn.skipped)) return askForReply([node]);
  showState();
  scrollToEnd();
}

async function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.onloadend = resolve;
      reader.readAsDataURL(file);
    });
    if (reader.error) showError(`${file.name}: ${reader.error.message}`);
    else attached.push(reader.result);
  }
  showState();
}

function showState() {
  const buttons = attached.map((url, place) => {
    const button = Object.assign(document.createElement("button"), { title: "Remove this image" });
    button.append(picture(url));
    button.addEventListener("click", () => {
      attached.splice(place, 1);
      showState();
    });
    return button;
  });
  $("attached").replaceChildren(...buttons);
  $("send").textContent = stopper ? "Stop" : "Send";
  const [call] = openCalls();
  $("call").hidden = !call;
  $("call-name").textContent = call?.function.name ?? "";
  $("welcome").hidden = turns.length > 0;
  save();
}

async function api(path, options) {
  try {
    return await request(path, $("key").value.trim(), options);
  } catch (error) {
    if (error.status === 401) $("settings").open = true;
    throw error;
  }
}

async function showModel() {
  try {
    const [model] = (await (await api("models")).json()).data;
    [$("model").textContent, context] = [model.id, model.max_model_len];
    $("attach").hidden = !model.supports_image_in;
  } catch (error) {
    $("model").textContent = error.status === 401 ? "needs its API key" : "cannot be reached";
  }
}

// The second click of a double click would stop the reply, or answer the next call.
function onClick(id, action) {
  $(id).addEventListener("click", (event) => event.detail < 2 && action());
}

function onEnter(id, action) {
  $(id).addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) action();
  });
}

onClick("send", () => (stopper ? stopper.abort() : ask()));
onEnter("input", ask);
onClick("answer", () => settleCall(false));
onEnter("result", () => settleCall(false));
onClick("skip", () => settleCall(true));
onClick("example", () => {
  $("input").value ||= $("example").textContent;
  $("input").focus();
});
onClick("clear", () => {
  stopper?.abort();
  turns = [];
  $("result").value = "";
  $("log").replaceChildren();
  showState();
});
onClick("attach", () => $("files").click());
$("files").addEventListener("change", async () => {
  await attach([...$("files").files]);
  $("files").value = "";
});
addEventListener("paste", (event) => {
  const files = [...event.clipboardData.files].filter((file) => file.type.startsWith("image/"));
  if (files.length && !$("attach").hidden) attach(files);
});
$("key").addEventListener("change", showModel);
addEventListener("pagehide", save);
addEventListener("visibilitychange", save);
try {
  restore();
} catch {
  // The browser allows no storage, which `save` then shows.
}
showState();
scrollToEnd();
showModel();
