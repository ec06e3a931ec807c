"""Audio as phones, browsers, services and pipes write it is read whole, and keeps its timing."""

import io
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

RATE = 16_000
TIME = np.arange(2 * RATE) / RATE
SWEEP = np.float32(np.rint(9000 * np.sin(2 * np.pi * 200 * TIME * (1 + TIME))) / 2**15)
GRAPHS = """
import dataflow as df
same = df.Graph()
same.output("y", same.input("x", (None,)))
six = df.Graph()
six.output("y", six.input("x", (None, 6)))
"""


@pytest.fixture
def heard(dataflow):
    """The samples and the rate that the command finds in some bytes, and its warnings."""
    Path("g.py").write_text(GRAPHS)

    def run(data, options="", graph="same"):
        Path("in").write_bytes(data)
        result = dataflow(f"run g.py:{graph} in --backend numpy -o out.wav {options}")
        if result.status:
            return None, None, result.problems
        return *soundfile.read("out.wav", dtype="float32"), result.problems

    return run


def written(samples, kind, subtype=None, rate=RATE, endian="FILE"):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, endian, kind)
    return file.getvalue()


class Pipe:
    def __init__(self, file):
        self.write = file.write


def muxed(kind, codec, *tracks, piped=False, pause=None, video=False):
    """`pause` is the sample from which timestamps are later, and by how many seconds."""
    file = io.BytesIO()
    with av.open(Pipe(file) if piped else file, "w", kind) as container:
        streams = [container.add_stream(codec, RATE, layout="mono") for _ in tracks]
        if video:
            pictures = container.add_stream("mpeg4", 5, width=16, height=16)
            for frame in [*(av.VideoFrame(16, 16) for _ in range(15)), None]:
                container.mux(pictures.encode(frame))
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
            for packet in [*stream.encode(frame), *stream.encode(None)]:
                if pause and packet.pts * packet.time_base >= Fraction(pause[0], RATE):
                    packet.pts = packet.dts = packet.pts + int(pause[1] / packet.time_base)
                container.mux(packet)
    return file.getvalue()


def assert_sounds_like(actual, expected):
    """A lossy codec changes the samples a little. A shift of a millisecond changes them wholly."""
    assert 0 <= len(actual) - len(expected) <= 1024
    assert np.sqrt(np.mean((actual[: len(expected)] - expected) ** 2)) < 0.05


@pytest.mark.parametrize(
    ("kind", "codec", "video"),
    [
        ("ipod", "aac", False),
        ("mp4", "aac", True),
        ("webm", "libopus", False),
        ("mov", "alac", True),
    ],
)
def test_phone_browser_and_video_recordings(heard, kind, codec, video):
    samples, rate, problems = heard(muxed(kind, codec, SWEEP, video=video))
    assert (rate, problems) == (RATE, [])
    assert_sounds_like(samples, SWEEP)


def test_amr_keeps_the_pauses_that_a_phone_marks(heard):
    speech, comfort_noise, nothing = b"\x3c" + bytes(range(31)), b"\x44" + bytes(5), b"\x7c"
    samples, rate, problems = heard(b"#!AMR\n" + speech * 10 + comfort_noise + nothing * 39)
    assert (len(samples), rate, problems) == (8000, 8000, [])
    assert samples[:1600].any()


@pytest.mark.parametrize("rate", [8000, 12_000, 48_000])
@pytest.mark.parametrize("subtype", ["OPUS", "VORBIS"])
def test_ogg_has_its_headers_rate_and_length(heard, rate, subtype):
    samples, found, problems = heard(written(SWEEP[:7777], "OGG", subtype, rate))
    assert (len(samples), found, problems) == (7777, rate, [])
    assert_sounds_like(samples, SWEEP[:7777])


@pytest.mark.parametrize("subtype", ["OPUS", "VORBIS"])
def test_surround_channels_are_in_the_files_order(heard, subtype):
    data = written(SWEEP[:4000, None] * np.arange(1, 7) / 6, "OGG", subtype, 48_000)
    once = soundfile.read(io.BytesIO(data))[0]
    np.testing.assert_allclose(heard(data * 2, graph="six")[0][:3000], once[:3000], atol=1e-4)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "AIFF", "AU", "CAF", "W64"])
def test_joined_lossless_files_give_every_sample(heard, kind):
    samples, _, problems = heard(b"".join(written(part, kind) for part in np.split(SWEEP, 4)))
    assert problems == []
    np.testing.assert_array_equal(samples, SWEEP)


@pytest.mark.parametrize(
    "encode",
    [
        lambda part: written(part, "MP3"),
        lambda part: muxed("mp3", "libmp3lame", part),  # each with a tag before it
        lambda part: written(part, "OGG", "OPUS"),
        lambda part: written(part, "OGG", "VORBIS"),
        lambda part: muxed("ipod", "alac", part),
        lambda part: muxed("matroska", "flac", part, piped=True),
        lambda part: muxed("wav", "pcm_s16le", part, piped=True),
    ],
    ids=["mp3", "tagged mp3", "opus", "vorbis", "m4a", "piped mka", "piped wav"],
)
def test_joined_and_chained_files_keep_their_timing(heard, encode):
    samples, rate, problems = heard(b"".join(map(encode, np.split(SWEEP, 4))))
    assert (len(samples), rate, problems) == (len(SWEEP), RATE, [])
    assert_sounds_like(samples, SWEEP)


def test_a_later_piece_is_brought_to_the_first_rate_but_never_mixed_down(heard):
    first = written(SWEEP[:RATE], "WAV")
    samples, rate, _ = heard(first + written(SWEEP[RATE::2], "WAV", rate=RATE // 2))
    assert (len(samples), rate) == (len(SWEEP), RATE)
    assert_sounds_like(samples, SWEEP)
    (error,) = heard(first + written(np.zeros((100, 2)), "WAV"))[2]
    assert "starts with 1 channel(s), and has 2 after 1.0 s" in error


def test_tags_and_padding_around_an_mp3_are_no_pieces(heard):
    tag = b"ID3\3\0\0\0\0\0\x10" + bytes(16)
    samples, _, problems = heard(
        tag + bytes(500) + written(SWEEP, "MP3") + tag + b"TAG" + bytes(125)
    )
    assert (len(samples), problems) == (len(SWEEP), [])


def test_an_mp3_of_variable_rate_that_states_no_length(heard):
    audio = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 4000), SWEEP / 99])
    with av.open(io.BytesIO(written(audio, "MP3"))) as container:
        frames = b"".join(map(bytes, container.demux()))
    samples, _, problems = heard(frames)
    assert (0 <= len(samples) - len(audio) < 2000, problems) == (True, [])


@pytest.mark.parametrize("kind", ["wav", "aiff", "au", "w64", "caf", "flac"])
def test_a_file_that_was_written_to_a_pipe(heard, kind):
    codec = {"flac": "flac", "aiff": "pcm_s16be", "au": "pcm_s16be"}.get(kind, "pcm_s16le")
    samples, _, problems = heard(muxed(kind, codec, SWEEP, piped=True))
    assert problems == []
    np.testing.assert_array_equal(samples, SWEEP)


@pytest.mark.parametrize("kind", ["webm", "ogg"])
@pytest.mark.parametrize("seconds", [2, 4])
def test_opus_keeps_its_pauses(heard, kind, seconds):
    """To within 2 ms, since WebM's timestamps are whole milliseconds."""
    sound = np.resize(SWEEP, seconds * RATE)
    unbroken, _, _ = heard(muxed(kind, "libopus", sound))
    samples, _, problems = heard(muxed(kind, "libopus", sound, pause=(RATE - 200, 3)))
    assert (problems, len(samples)) == ([], pytest.approx(len(unbroken) + 3 * RATE, abs=32))
    assert not samples[RATE + 400 : 3 * RATE].any()
    resumed = unbroken[RATE + 400 :]
    shifted = (samples[4 * RATE + 400 + lag :][:15_000] for lag in range(-32, 33))
    assert min(abs(each - resumed[:15_000]).max() for each in shifted) < 0.01


def test_a_jump_in_time_past_the_limit_is_refused(heard):
    (error,) = heard(muxed("webm", "libopus", SWEEP, pause=(RATE, 10**6)))[2]
    assert "timestamps jump by 1,000,000 s" in error


@pytest.mark.parametrize("kind", ["FLAC", "OGG"])
@pytest.mark.parametrize("share", [0.3, 0.5, 0.7])
def test_damage_in_the_middle_shifts_nothing(heard, kind, share):
    data = bytearray(written(np.random.default_rng(0).normal(0, 0.1, 5 * RATE), kind))
    whole, _, _ = heard(bytes(data))
    data[int(len(data) * share) : int(len(data) * share) + 40] = bytes(40)
    samples, _, (message,) = heard(bytes(data))
    assert "damaged" in message
    if samples is not None:
        np.testing.assert_array_equal(samples[-4000:], whole[-4000:])
        assert len(samples) == len(whole)


@pytest.mark.parametrize("declared", [0, 1000])
@pytest.mark.parametrize("rest", [SWEEP, np.zeros(3000, np.float32)], ids=["sound", "silence"])
def test_samples_after_a_wavs_declared_end_are_read(heard, declared, rest):
    data = written(SWEEP[:declared], "WAV") + np.int16(rest * 2**15).tobytes()
    np.testing.assert_array_equal(heard(data)[0], np.concatenate([SWEEP[:declared], rest]))


@pytest.mark.parametrize(("kind", "endian"), [("AIFF", "FILE"), ("WAV", "BIG")])
def test_those_that_no_library_reads_are_refused(heard, kind, endian):
    (error,) = heard(written(SWEEP, kind, endian=endian) + b"\1\2" * 999)[2]
    assert "its header does not describe all of its samples" in error


@pytest.mark.parametrize(
    "trailer",
    [b"TAG" + b"x" * 125, b"ID3\3\0\0\0\0\0\1x", bytes(300), b"LIST\5\0\0\0INFOx\0cue \1\0\0\0x"],
)
def test_tags_and_padding_after_a_wav_are_no_samples(heard, trailer):
    samples, _, problems = heard(written(SWEEP, "WAV") + trailer)
    assert (samples.tolist(), problems) == (SWEEP.tolist(), [])


def test_one_of_several_tracks_must_be_chosen(heard):
    data = muxed("matroska", "flac", SWEEP, -SWEEP)
    assert "2 audio track(s); pick one with --track" in heard(data)[2][0]
    np.testing.assert_array_equal(heard(data, "--track 2")[0], -SWEEP)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.mp3\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.usefixtures("heard")
def test_a_playlists_entries_are_not_opened(fails, playlist):
    Path("other.mp3").write_bytes(written(SWEEP, "MP3"))
    Path("list.mp3").write_text(playlist)
    assert "another format" in fails("run g.py:same list.mp3")


@pytest.mark.usefixtures("heard")
def test_a_folders_recordings_all_run_and_its_other_files_are_told_of(dataflow):
    Path("calls").mkdir()
    Path("elsewhere").mkdir()
    Path("calls/linked").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../calls")
    Path("elsewhere/a.m4a").write_bytes(muxed("ipod", "aac", SWEEP))
    Path("calls/b.WEBM").write_bytes(muxed("webm", "libopus", SWEEP))
    Path("calls/c").write_bytes(written(SWEEP, "WAV"))
    Path("calls/notes.txt").write_text("three calls")
    result = dataflow("run g.py:same calls --backend numpy -o out/")
    assert (result.status, "1 file(s), such as 'calls/notes.txt'" in result.err) == (0, True)
    made = sorted(path.as_posix() for path in Path("out").rglob("*.npz"))
    assert made == ["out/b.npz", "out/c.npz", "out/linked/a.npz"]


@pytest.mark.usefixtures("heard")
def test_a_plain_wav_does_not_load_ffmpeg():
    Path("in.wav").write_bytes(written(SWEEP, "WAV"))
    code = (
        "import sys; from dataflow.cli import main; "
        "status = main('run g.py:same in.wav --backend numpy -o y.npy'.split()); "
        "sys.exit(status or 'av' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
