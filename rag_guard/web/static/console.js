// What every page needs: requests, signing in and out, the theme, and the list's two forms.

export const $ = (selector) => document.querySelector(selector);
export const { root, visitor } = document.documentElement.dataset;

/** Resolves to the reply's JSON. Rejects with a readable message, the status and that JSON. */
export async function post(path, body = {}) {
  let response;
  try {
    response = await fetch(root + path, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-Shown-Reviewer": encodeURIComponent(visitor) },
      body: JSON.stringify(body),
      // A proxy whose session has ended redirects to its sign-in page, which is no success.
      redirect: "error",
      signal: AbortSignal.timeout(path.endsWith("archive") ? 600_000 : 30_000),
    });
  } catch {
    throw new Error("The console did not answer.");
  }
  if (response.status === 204) return {};
  const type = response.headers.get("Content-Type") ?? "";
  const reply = type.includes("json") ? await response.json() : null;
  if (response.ok && reply) return reply;
  const said = reply?.message ?? (type.includes("text/plain") ? await response.text() : null);
  const error = new Error(said ?? `The server answered with status ${response.status}.`);
  throw Object.assign(error, { status: response.status, reply });
}

export function fail(message) {
  $("#failure").textContent = message;
}

async function signIn(token) {
  await post("sign-in", { token });
  location.reload();
}

function followLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", location.pathname + location.search);
  signIn(token).catch((error) => visitor || fail(error.message));
}
followLink();
addEventListener("hashchange", followLink);

$("#sign-in")?.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(event.target.elements.token.value).catch((error) => fail(error.message));
});

$("#sign-out")?.addEventListener("click", async () => {
  try {
    await post("sign-out");
  } catch (error) {
    if (error.status !== 401) return fail(`You are still signed in. ${error.message}`);
  }
  for (const key of Object.keys(sessionStorage)) {
    if (key.startsWith("rag-guard ")) sessionStorage.removeItem(key);
  }
  location.replace(root);
});

$("#theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = theme === system ? "" : theme;
  localStorage.setItem("rag-guard theme", dataset.theme);
});

// Empty filters stay out of the address, which people share.
$("#filters")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

const archive = $("#archive");
if (archive) {
  const [form, result, go, back] = ["#archive form", "#archived", "#do-archive", "#unarchive"].map($);
  const given = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value));
  let [changed, asked, at] = [false, 0, Number(archive.dataset.at)];

  /** Only the latest request's reply is shown, and only a count that is shown can be archived. */
  async function send(path, body, waiting) {
    const mine = ++asked;
    go.disabled = back.disabled = true;
    result.textContent = waiting;
    const reply = await post(path, body).catch(({ message }) => ({ message: `That failed. ${message}` }));
    if (!body.dry_run && "items" in reply) [changed, at] = [true, path === "archive" && (reply.at ?? at)];
    if (mine !== asked) return;
    result.textContent = reply.message;
    go.disabled = !(body.dry_run && reply.items);
    back.disabled = !at;
  }
  const count = () => send("archive", { ...given(), dry_run: true }, "Counting…");

  $("#open-archive").addEventListener("click", () => {
    archive.showModal();
    count();
  });
  $("#close-archive").addEventListener("click", () => archive.close());
  archive.addEventListener("close", () => changed && location.reload());
  form.addEventListener("input", count);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!go.disabled) send("archive", given(), "Archiving…");
  });
  back.addEventListener("click", () => send("unarchive", { at }, "Bringing them back…"));
}
