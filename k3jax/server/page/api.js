// The page's requests. Every failure becomes an error that says its cause and the way on.
const GONE = "The server cannot be reached. Check that it is running, then send again.";
const LOST = "The connection was lost during the reply. Check the server, then send again.";

async function refusal(response) {
  const body = await response.json().catch(() => null);
  const status = `${response.status} ${response.statusText}`.trim();
  const fallback =
    `The server, or a proxy in front of it, answered ${status}. ` +
    "Check that the server is running, then send again.";
  const error = new Error(body?.error?.message ?? fallback);
  return Object.assign(error, { status: response.status, code: body?.error?.code });
}

// A stop by the user stays an AbortError.
const explained = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};

export async function request(path, key, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  // A header holds bytes, one to a character.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  if (key) headers.set("Authorization", `Bearer ${bytes}`);
  const response = await fetch(`v1/${path}`, { headers, ...options }).catch(explained(GONE));
  if (!response.ok) throw await refusal(response);
  return response;
}

export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read().catch(explained(LOST))).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error(LOST);
}
