// What a plot needs of a series of any length, in constant memory and time.
const MOST_BUCKETS = 4096;
const MOST_LANES = 128;

/**
 * The least and greatest value of each lane, over each bucket of `stride` steps, so that no peak is
 * lost. When the buckets run out, each pair merges and the stride doubles.
 */
export class Envelope {
  steps = 0;
  stride = 1;
  low = Infinity;
  high = -Infinity;
  notFinite = 0;

  /** A step holds `width` numbers. If they are many, neighbours share a lane. */
  constructor(width) {
    this.width = width;
    this.lanes = Math.min(width, MOST_LANES);
    this.lows = new Float32Array(MOST_BUCKETS * this.lanes).fill(Infinity);
    this.highs = new Float32Array(MOST_BUCKETS * this.lanes).fill(-Infinity);
  }

  add(numbers, width) {
    const { lanes, lows, highs } = this;
    for (let at = 0; at < numbers.length; ) {
      if (this.steps === MOST_BUCKETS * this.stride) this.#merge();
      const count = Math.min(this.stride - (this.steps % this.stride), (numbers.length - at) / width);
      const end = at + count * width;
      for (let column = 0; column < width; column++) {
        const cell = Math.floor(this.steps / this.stride) * lanes + Math.floor((column * lanes) / width);
        let low = lows[cell];
        let high = highs[cell];
        for (let each = at + column; each < end; each += width) {
          const x = numbers[each];
          if (!Number.isFinite(x)) {
            this.notFinite++;
            continue;
          }
          if (x < low) low = x;
          if (x > high) high = x;
        }
        this.low = Math.min(this.low, (lows[cell] = low));
        this.high = Math.max(this.high, (highs[cell] = high));
      }
      this.steps += count;
      at = end;
    }
  }

  /** A lane's extremes from one step up to another. With no value there, low exceeds high. */
  range(lane, from, to) {
    let [low, high] = [Infinity, -Infinity];
    const end = from < this.steps ? Math.min(to, this.steps) / this.stride : 0;
    for (let bucket = Math.floor(from / this.stride); bucket < end; bucket++) {
      low = Math.min(low, this.lows[bucket * this.lanes + lane]);
      high = Math.max(high, this.highs[bucket * this.lanes + lane]);
    }
    return [low, high];
  }

  #merge() {
    const { lanes, lows, highs } = this;
    const half = lows.length / 2;
    for (let cell = 0; cell < half; cell++) {
      const first = 2 * cell - (cell % lanes);
      lows[cell] = Math.min(lows[first], lows[first + lanes]);
      highs[cell] = Math.max(highs[first], highs[first + lanes]);
    }
    lows.fill(Infinity, half);
    highs.fill(-Infinity, half);
    this.stride *= 2;
  }
}
