// Requests to the page's server.

// No response arrived, so it is unknown whether the server acted on the request.
export class ConnectionError extends Error {
  constructor() {
    super("The server has stopped: run the command again.");
  }
}

// The server rejected the request. `body` is its JSON response.
export class ResponseError extends Error {
  constructor(status, body) {
    super(body.error);
    this.status = status;
    this.body = body;
  }
}

export const buildUrl = (path, query = {}) => `${path}?${new URLSearchParams(query)}`;

async function fetchBlob(url, options) {
  let response, blob;
  try {
    response = await fetch(url, options);
    blob = await response.blob();
  } catch {
    throw new ConnectionError();
  }
  if (!response.ok) throw new ResponseError(response.status, await parseJson(blob));
  return blob;
}

const parseJson = async (blob) => JSON.parse(await blob.text());

export const getJson = async (path, query) => parseJson(await fetchBlob(buildUrl(path, query)));
export const getBitmap = async (path, query) => createImageBitmap(await fetchBlob(buildUrl(path, query)));

export async function postJson(path, body = {}, options = {}) {
  const headers = { "Content-Type": "application/json" };
  return parseJson(await fetchBlob(path, { method: "POST", headers, body: JSON.stringify(body), ...options }));
}
