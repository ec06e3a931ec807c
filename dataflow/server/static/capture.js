// Runs on the audio thread, and posts the microphone's samples in chunks.
const CHUNK = 1024;

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    held = [];

    process([[samples]]) {
      this.held.push(...(samples ?? []));
      if (this.held.length >= CHUNK) this.port.postMessage(Float32Array.from(this.held.splice(0)));
      return true;
    }
  },
);
