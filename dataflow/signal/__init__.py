"""Streaming signal processing. Every result is the same however the input is cut into chunks."""

from dataflow.signal.design import window
from dataflow.signal.filters import biquad, fir, mono, resample
from dataflow.signal.framing import frame
from dataflow.signal.lengths import pad, trim
from dataflow.signal.pcm import decode_pcm, encode_pcm
from dataflow.signal.segments import Segment, SpeechEvent, speech_segments
from dataflow.signal.spectra import istft, log_mel, magnitude, overlap_add, stft

__all__ = [
    "Segment",
    "SpeechEvent",
    "biquad",
    "decode_pcm",
    "encode_pcm",
    "fir",
    "frame",
    "istft",
    "log_mel",
    "magnitude",
    "mono",
    "overlap_add",
    "pad",
    "resample",
    "speech_segments",
    "stft",
    "trim",
    "window",
]
