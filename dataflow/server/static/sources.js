// Where a visitor's audio comes from. Each source has a `name` and these two methods:
//   open(rate, stopped)  gets it ready, and gives its length in seconds if it has one
//   pour(sink, stopped)  sends its samples until they run out, or the signal `stopped` is aborted
// Their errors say what to do, in words that follow the source's name.
import { sleep } from "./dom.js";

const PACED_SECONDS = 0.1;
const CALL_PACKET_SECONDS = 0.04;
const NO_MICROPHONE = "none was found; connect one, or choose a file";
const MICROPHONE_PROBLEMS = {
  NotAllowedError: "the browser refused it; allow it in this site's settings, and try again",
  NotFoundError: NO_MICROPHONE,
  OverconstrainedError: NO_MICROPHONE,
  NotReadableError: "it could not be opened; close any other program that uses it, and try again",
};

const failWith = (text) => () => Promise.reject(new Error(text));

export class AudioFile {
  #file;
  #isPaced;
  #rate;
  #samples;

  constructor(file, isPaced) {
    [this.name, this.#file, this.#isPaced] = [file.name, file, isPaced];
  }

  async open(rate) {
    [this.#rate, this.#samples] = [rate, await decode(this.#file, rate)];
    return this.#samples.length / rate;
  }

  async pour(sink, stopped) {
    let due = performance.now();
    for (let at = 0; at < this.#samples.length && !stopped.aborted; ) {
      const isPaced = this.#isPaced();
      const count = Math.min(sink.mostSamples, isPaced ? Math.round(this.#rate * PACED_SECONDS) : Infinity);
      sink.send(this.#samples.subarray(at, (at += count)));
      due = isPaced ? due + (1000 * count) / this.#rate : performance.now();
      if (isPaced) await sleep(due - performance.now());
      while (sink.isCongested() && !stopped.aborted) await sleep(2);
    }
  }
}

/** Stands in for a microphone: it is silent, but for the files that it is given to say. */
export class FileCaller {
  name = "Call";
  #first;
  #rate;
  #unsaid = new Float32Array(0);

  constructor(first) {
    this.#first = first;
  }

  async open(rate) {
    this.#rate = rate;
    await this.say(this.#first);
    return null;
  }

  /** It takes the place of what is left of the last file. */
  async say(file) {
    this.#unsaid = await decode(file, this.#rate).catch(({ message }) => failWith(`${file.name}: ${message}`)());
  }

  async pour(sink, stopped) {
    const count = Math.min(sink.mostSamples, Math.round(this.#rate * CALL_PACKET_SECONDS));
    for (let due = performance.now(); !stopped.aborted; due += (1000 * count) / this.#rate) {
      while (sink.isCongested() && !stopped.aborted) await sleep(20);
      const packet = new Float32Array(count);
      packet.set(this.#unsaid.subarray(0, count));
      this.#unsaid = this.#unsaid.subarray(count);
      sink.send(packet);
      if (due > performance.now()) await sleep(due - performance.now());
    }
  }
}

async function decode(file, rate) {
  const bytes = await file.arrayBuffer().catch(failWith("it cannot be read; choose a file, of under 2 GB"));
  if (!bytes.byteLength) throw new Error("the file is empty; choose another");
  const audio = await new OfflineAudioContext(1, 1, rate)
    .decodeAudioData(bytes)
    .catch(failWith("this browser finds no audio in it, or too much to hold; try WAV, FLAC or MP3"));
  return mono(audio);
}

function mono(audio) {
  const mixed = audio.getChannelData(0);
  const count = audio.numberOfChannels;
  for (let channel = 1; channel < count; channel++) {
    const samples = audio.getChannelData(channel);
    for (let at = 0; at < mixed.length; at++) mixed[at] += samples[at];
  }
  for (let at = 0; count > 1 && at < mixed.length; at++) mixed[at] /= count;
  return mixed;
}

export class Microphone {
  name = "Microphone";
  #track;
  #capture;
  #isCall;

  /** In a call, the answer from the loudspeakers must not be taken for the caller. */
  constructor(isCall) {
    this.#isCall = isCall;
  }

  async open(rate, stopped) {
    if (!navigator.mediaDevices) throw new Error("a browser gives it only to localhost or HTTPS; use either");
    const audio = { channelCount: 1, noiseSuppression: this.#isCall, echoCancellation: this.#isCall };
    const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch(({ name }) => {
      throw new Error(MICROPHONE_PROBLEMS[name] ?? MICROPHONE_PROBLEMS.NotReadableError);
    });
    [this.#track] = stream.getTracks();
    onAbort(stopped, () => this.#track.stop());
    await this.#connect(stream, rate, stopped).catch(
      failWith(`this browser cannot record at ${rate} Hz, or has lost the server; reload, or choose a file`),
    );
    return null;
  }

  async #connect(stream, rate, stopped) {
    const context = new AudioContext({ sampleRate: rate });
    onAbort(stopped, () => context.close());
    await context.audioWorklet.addModule("static/capture.js");
    const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    this.#capture = new AudioWorkletNode(context, "capture", options);
    context.createMediaStreamSource(stream).connect(this.#capture);
  }

  pour(sink, stopped) {
    this.#capture.port.onmessage = ({ data }) => sink.send(data);
    return new Promise((resolve, reject) => {
      this.#track.onended = () => reject(new Error("it was disconnected; connect it, and try again"));
      onAbort(stopped, resolve);
    });
  }
}

export function onAbort(signal, action) {
  if (signal.aborted) action();
  else signal.addEventListener("abort", () => action(), { once: true });
}
