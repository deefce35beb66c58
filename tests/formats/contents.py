"""What files and recordings hold, as plain values."""

from mcap.reader import make_reader


def samples_in(recording, *patterns):
    return [(s.channel, s.time_ns, bytes(s.payload)) for s in recording.samples(*patterns)]


def skipped(report):
    return {key.what: count for key, count in report.skipped.items()}


def messages_in(path):
    """By the format's own reader, through the index."""
    with path.open("rb") as file:
        return [
            (
                (channel.topic, channel.message_encoding, channel.metadata),
                schema and (schema.name, schema.encoding, schema.data),
                (message.log_time, message.publish_time, message.sequence, message.data),
            )
            for schema, channel, message in make_reader(file, validate_crcs=True).iter_messages()
        ]


def cut(path, size):
    short = path.with_name(f"cut{path.suffix}")
    short.write_bytes(path.read_bytes()[:size])
    return short
