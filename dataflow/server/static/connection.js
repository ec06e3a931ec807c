// One stream over the WebSocket protocol, with its outputs in binary.
const MOST_BUFFERED = 1 << 20;
const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  float16: globalThis.Float16Array, float32: Float32Array, float64: Float64Array,
  complex64: Float32Array, complex128: Float64Array,
};

function parse(data) {
  if (typeof data === "string") return JSON.parse(data);
  const start = 4 + new DataView(data).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(data.slice(4, start)));
  const Numbers = ARRAYS[header.dtype];
  if (!Numbers) return { ...header, data: `${data.byteLength - start} bytes` };
  return { ...header, numbers: Float32Array.from(new Numbers(data, start), Number) };
}

export class Connection {
  #socket;
  #tracks;
  #ended = false;

  constructor(model, start, tracks) {
    const url = new URL(`stream/${encodeURIComponent(model)}`, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    this.#tracks = tracks;
    const socket = (this.#socket = new WebSocket(url));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.#say({ type: "start", outputs: "binary", ...start });
    let problem = "The connection was lost.";
    const started = new Promise((resolve) => {
      socket.onmessage = ({ data }) => {
        const message = parse(data);
        if (message.type === "output") tracks.addOutput(message);
        else if (message.type === "ready") resolve();
        else if (message.type === "error") problem = message.error;
      };
    });
    /** Gives a summary once the stream has ended, or fails with the server's reason. */
    this.done = new Promise((resolve, reject) => {
      socket.onclose = ({ code }) => {
        const summary = tracks.finish();
        if (code === 1000) resolve(summary);
        else reject(new Error(problem));
      };
    });
    this.ready = Promise.race([started, this.done]);
  }

  get isSending() {
    return !this.#ended && this.#socket.readyState === WebSocket.OPEN;
  }

  get isCongested() {
    return this.isSending && this.#socket.bufferedAmount > MOST_BUFFERED;
  }

  send(samples) {
    if (!this.isSending) return;
    this.#socket.send(samples);
    this.#tracks.addInput(samples);
  }

  set(parameters) {
    if (this.isSending) this.#say({ type: "set", parameters });
  }

  end() {
    if (this.isSending) this.#say({ type: "end" });
    this.#ended = true;
  }

  abandon() {
    this.#socket.close();
  }

  #say(message) {
    this.#socket.send(JSON.stringify(message));
  }
}
