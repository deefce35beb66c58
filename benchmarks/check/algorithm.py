"""Answers each sample with its payload."""

import sensorloop

with sensorloop.connect() as loop:
    samples, answers = loop.subscribe("imu"), loop.publisher("answer", encoding="raw")
    for sample in samples:
        answers.send(sample.payload, sample.time_ns)
        if bytes(sample.payload) == b"last":
            break
