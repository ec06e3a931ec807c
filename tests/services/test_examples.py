import asyncio
import re
import subprocess
import sys

import numpy as np
import soundfile
import websockets

from examples import voice_agent
from tests.shared import CLIP, ROOT


def printed(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True, timeout=120)


def test_the_segmenter_finds_each_utterance_with_its_pre_roll():
    found = np.array(re.findall(r"[\d.]+(?= s)", printed("examples/segmenter.py")), float)
    speech = np.array([0.54, 1.70, 2.53, 3.94, 4.90, 6.24])
    np.testing.assert_allclose(found, speech + np.tile([-0.2, 0.3], 3), atol=0.08)


def test_the_voice_agent_plays_replies():
    heard = re.fullmatch(
        r"Said 6.8 s, and heard (.*) s of replies.\n", printed("-m", "examples.voice_agent")
    )
    assert 1.8 <= float(heard[1]) < 5.6  # the last reply whole, and the others cut off or not


def test_a_caller_talks_over_a_reply_of_30_seconds():
    pcm = soundfile.read(CLIP, dtype="int16")[0]
    first, second = pcm[:36_000].tobytes(), pcm[36_000:72_000].tobytes()
    requests = []

    async def service(connection):
        await connection.recv()
        requests.append("asked")
        level, seconds = (1000, 30) if len(requests) == 1 else (2000, 1)
        for _ in range(seconds):
            await connection.send(np.full(16_000, level, "<i2").tobytes())
        if seconds > 1:
            await connection.wait_closed()
            requests.append("cancelled")

    async def main():
        async with websockets.serve(service, "127.0.0.1", 0) as server:
            app = voice_agent.make_app(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            async with voice_agent.serving(app) as url:
                async with websockets.connect(url, proxy=None, open_timeout=60) as call:
                    await call.send(first)
                    heard = [await call.recv() for _ in range(5)]
                    await call.send(second[:24_000])
                    await call.send(second[24_000:])
                    await call.send(b"")
                    return b"".join(heard + [packet async for packet in call])

    heard = np.frombuffer(asyncio.run(main()), "<i2")
    assert sorted(requests) == ["asked", "asked", "cancelled"]
    assert heard[-16_000:].tolist() == [2000] * 16_000
    assert set(heard[:-16_000]) == {1000}
    assert len(heard) < 16_000 * 10
