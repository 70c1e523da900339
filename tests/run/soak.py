"""A seeded mix of threads, sequences, failures, cancellations and closing. Each answer is checked.

The model only copies, so that its numbers are true on the stand-in for CUDA as well.
"""

import contextlib
import random
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

from onnxsplit import Pipeline, RunError, split_to_folder

from ..support import parse

WIDTH = 64


def copying_parts(folder):
    """`y` is `x`, and `before` the last step's `x`. The third part fails on a bad `shape`."""
    model = parse(
        """g (float[1,n] x, int64[2] shape, float[1,past] past_x)
            => (float[?,?] y, float[1,?] before, float[1,n] present_x) {
            a = Flatten(x)  b = Flatten(a)  present_x = Flatten(a)  before = Flatten(past_x)
            c = Reshape(b, shape)  y = Flatten(c) }"""
    )
    cuts = ["a", ["b", "present_x"], ["c", "before"]]
    split_to_folder(model, folder, cut_points=cuts, verify=False)
    return folder


def feeds_for(number, fails=False):
    shape = [1, WIDTH + fails]
    return {"x": np.full((1, WIDTH), number, np.float32), "shape": np.int64(shape)}


class Client:
    def __init__(self, pipe, seed):
        self.pipe, self.draw, self.checked = pipe, random.Random(seed), 0
        self.watched = []

    def request(self, fails=False):
        number = self.draw.randrange(1 << 20)
        return number, feeds_for(number, fails) | {"past_x": np.zeros((1, 1), np.float32)}

    def check(self, number, y):
        assert y.shape == (1, WIDTH) and (y == number).all()
        self.checked += 1

    def run(self):
        number, feeds = self.request()
        self.check(number, self.pipe.run(["y"], feeds)[0])

    def fail(self):
        feeds = self.request(fails=True)[1]
        with pytest.raises(RunError, match=r"part-02|closed"):
            self.pipe.submit(feeds).result()

    def submit_and_refill(self):
        (number, feeds), cancels = self.request(), self.draw.random() < 0.3
        feeds["x"] = feeds["x"].tolist()
        future = self.pipe.submit(feeds)
        feeds["x"][0][0] = -1.0
        self.watched.append((number, future))
        if cancels:
            future.cancel()

    def submit_from_a_callback(self):
        (_, first), (number, second), done = self.request(), self.request(), threading.Event()

        def again(_):
            try:
                future = self.pipe.submit(second)
                future.exception()
                self.watched.append((number, future))
            except RunError as error:
                assert "closed" in str(error)
            finally:
                done.set()

        self.pipe.submit(first).add_done_callback(again)
        assert done.wait(60)

    def map_and_leave(self):
        numbers, many = zip(*(self.request() for _ in range(12)), strict=True)
        taken = numbers[: self.draw.randint(1, 12)]
        for number, outputs in zip(taken, self.pipe.map(many), strict=False):
            self.check(number, outputs[0])

    def generate(self):
        with self.pipe.sequence() as sequence:
            last = None
            for _ in range(6):
                number = self.draw.randrange(1 << 20)
                if self.draw.random() < 0.3:
                    with pytest.raises(RunError, match=r"part-02|closed"):
                        sequence.run(["y"], feeds_for(-1, fails=True))
                y, before = sequence.run(["y", "before"], feeds_for(number))
                self.check(number, y)
                assert before.size == 0 if last is None else (before == last).all()
                last = number

    def work(self, enough):
        actions = [self.run, self.fail, self.submit_and_refill, self.submit_from_a_callback]
        actions += [self.map_and_leave, self.generate]
        try:
            while True:
                self.draw.choice(actions)()
                if self.checked > 150:
                    enough.set()
        except RunError as error:
            assert "closed" in str(error)
        finally:
            enough.set()
        for number, future in self.watched:
            with contextlib.suppress(CancelledError):
                self.check(number, future.result(60)[0])
        return self.checked


def soak(folder, devices, seed):
    """Close the pipeline while four clients are at work, and count the answers checked."""
    enough = [threading.Event() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool, Pipeline(folder, devices, threads=1) as pipe:
        clients = [pool.submit(Client(pipe, 4 * seed + k).work, enough[k]) for k in range(4)]
        assert all(each.wait(120) for each in enough)
    return sum(client.result() for client in clients)
