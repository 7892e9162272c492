// Whatever a user, a tool or the model wrote reaches the page only as a text node.
const $ = (id) => document.getElementById(id);
let messages = [];
let unanswered = []; // The calls whose results the user is still to type.
let attached = []; // The data URLs of the images that go with the next message.
let stopper = null;

function add(parent, kind, text = "") {
  const node = document.createElement("div");
  node.className = kind;
  node.textContent = text;
  parent.append(node);
  return node;
}

function picture(url) {
  return Object.assign(new Image(), { src: url, alt: "An image of yours" });
}

function showAttached() {
  const buttons = attached.map((url, place) => {
    const button = Object.assign(document.createElement("button"), { title: "Remove this image" });
    button.append(picture(url));
    button.addEventListener("click", () => {
      attached.splice(place, 1);
      showAttached();
    });
    return button;
  });
  $("attached").replaceChildren(...buttons);
}

async function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.onloadend = resolve;
      reader.readAsDataURL(file);
    });
    if (reader.error) add($("log"), "error", `${file.name}: ${reader.error.message}`);
    else attached.push(reader.result);
  }
  showAttached();
}

function showState() {
  showAttached();
  $("send").textContent = stopper ? "Stop" : "Send";
  const call = unanswered[0];
  $("input").placeholder = call ? `The result of ${call.function.name}` : "Message";
  $("log").scrollTop = $("log").scrollHeight;
}

async function api(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/${path}`, { headers, ...options });
  if (response.status === 401) $("settings").open = true;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}

function requestBody() {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  let tools;
  try {
    tools = JSON.parse($("tools").value.trim() || "null");
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
  return JSON.stringify({
    messages: [...system, ...messages],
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

async function streamInto(message, box) {
  const nodes = { reasoning_content: add(box, "reasoning"), content: add(box, "content") };
  const callNodes = [];
  const options = { method: "POST", body: requestBody(), signal: stopper.signal };
  for await (const chunk of chunksOf(await api("chat/completions", options))) {
    const [choice] = chunk.choices;
    const log = $("log");
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    for (const [field, node] of Object.entries(nodes)) {
      if (!choice.delta[field]) continue;
      message[field] += choice.delta[field];
      node.append(choice.delta[field]);
    }
    for (const { index, id, function: piece } of choice.delta.tool_calls ?? []) {
      if (id) {
        message.tool_calls[index] = { id, type: "function", function: { ...piece } };
        callNodes[index] = add(box, "call", `${piece.name} `);
      } else {
        message.tool_calls[index].function.arguments += piece.arguments;
        callNodes[index].append(piece.arguments);
      }
    }
    if (choice.usage) add(box, "usage", describe(choice));
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }
}

function isWhole(call) {
  try {
    return Boolean(JSON.parse(call.function.arguments));
  } catch {
    return false;
  }
}

// Returns whether the reply can stay in the conversation.
async function reply() {
  const message = { role: "assistant", reasoning_content: "", content: "", tool_calls: [] };
  const conversation = messages; // "New chat" may replace it meanwhile.
  const box = add($("log"), "assistant");
  stopper = new AbortController();
  showState();
  try {
    await streamInto(message, box);
  } catch (error) {
    if (error.name !== "AbortError") {
      add(box, "error", error.message);
      return false;
    }
  } finally {
    stopper = null;
  }
  message.tool_calls = message.tool_calls.filter(isWhole);
  conversation.push(message);
  if (conversation === messages && $("tools").value.trim()) unanswered = [...message.tool_calls];
  return true;
}

async function submit() {
  const text = $("input").value;
  if (stopper || !(text.trim() || attached.length)) return;
  const urls = attached.splice(0);
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = urls.length ? [...images, { type: "text", text }] : text;
  const call = unanswered.shift();
  messages.push(call ? { role: "tool", tool_call_id: call.id, content } : { role: "user", content });
  const node = add($("log"), call ? "tool" : "user", text);
  node.prepend(...urls.map(picture));
  $("input").value = "";
  if (!unanswered.length && !(await reply())) {
    // Hand the text back, to be sent again.
    messages.pop();
    node.remove();
    if (call) unanswered.unshift(call);
    $("input").value ||= text;
    attached.unshift(...urls);
  }
  showState();
}

async function showModel() {
  try {
    const [model] = (await (await api("models")).json()).data;
    $("model").textContent = model.id;
    $("attach").hidden = !model.supports_image_in;
  } catch (error) {
    $("model").textContent = $("settings").open ? "needs its API key" : error.message;
  }
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (stopper) stopper.abort();
  else submit();
});
$("input").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  submit();
});
$("clear").addEventListener("click", () => {
  stopper?.abort();
  [messages, unanswered, attached] = [[], [], []];
  $("log").replaceChildren();
  showState();
});
$("attach").addEventListener("click", () => $("files").click());
$("files").addEventListener("change", async () => {
  await attach([...$("files").files]);
  $("files").value = "";
});
$("input").addEventListener("paste", (event) => {
  const files = [...event.clipboardData.files].filter((file) => file.type.startsWith("image/"));
  if (!$("attach").hidden) attach(files);
});
$("key").addEventListener("change", showModel);
showState();
showModel();
