// One stream over the WebSocket protocol, with its outputs in binary.
const MOST_BUFFERED = 1 << 20;
const ARRAYS = {
  bool: Uint8Array, uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  float16: globalThis.Float16Array, float32: Float32Array, float64: Float64Array,
  complex64: Float32Array, complex128: Float64Array,
};
const UTF8 = new TextDecoder();

function parse(data) {
  if (typeof data === "string") return JSON.parse(data);
  const start = 4 + new DataView(data).getUint32(0, true);
  const header = JSON.parse(UTF8.decode(new Uint8Array(data, 4, start - 4)));
  const Numbers = ARRAYS[header.dtype];
  if (!Numbers) return { ...header, data: `${data.byteLength - start} bytes` };
  const numbers = new Numbers(data, start);
  return { ...header, numbers: Numbers === Float32Array ? numbers : Float32Array.from(numbers, Number) };
}

export class Connection {
  #socket;
  #ended = false;
  #settle;

  /** `start` makes the start message's fields, at the moment when it is sent. `handlers` are by message type. */
  constructor(model, start, handlers) {
    const url = new URL(`stream/${encodeURIComponent(model)}`, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = (this.#socket = new WebSocket(url));
    socket.binaryType = "arraybuffer";
    let problem = "the server could not be reached; check that it is running, and try again";
    socket.onopen = () => {
      problem = "the connection was lost; check that the server is running, and try again";
      this.#say({ type: "start", outputs: "binary", ...start() });
    };
    /** Gives null once all the output has come, or else the reason why it has not. */
    this.closed = new Promise((resolve) => (this.#settle = resolve));
    socket.onclose = ({ code }) => this.#settle(code === 1000 ? null : problem);
    socket.onmessage = ({ data }) => {
      const message = parse(data);
      if (message.type === "error") problem = message.error;
      else handlers[message.type]?.(message);
    };
  }

  get isSending() {
    return !this.#ended && this.#socket.readyState === WebSocket.OPEN;
  }

  get isCongested() {
    return this.isSending && this.#socket.bufferedAmount > MOST_BUFFERED;
  }

  send(samples) {
    this.#socket.send(samples);
  }

  set(parameters) {
    if (this.isSending) this.#say({ type: "set", parameters });
  }

  interrupt(node) {
    if (this.isSending) this.#say({ type: "interrupt", node });
  }

  end() {
    if (this.isSending) this.#say({ type: "end" });
    this.#ended = true;
  }

  /** It does not wait for the close event, which a server that hangs would put off. */
  abandon(reason) {
    this.#socket.close();
    this.#settle(reason);
  }

  #say(message) {
    this.#socket.send(JSON.stringify(message));
  }
}
