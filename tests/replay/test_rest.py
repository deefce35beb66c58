import http.client
import json
import shutil
import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tests.replay.playing import flagged, on, sequences, to_the_end


@pytest.fixture
def call(up):
    def request(method, path, body=None, **headers):
        port = urlsplit(up.metrics_url).port
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            text = json.dumps(body) if isinstance(body, dict) else body
            connection.request(
                method, path, text, {k.replace("_", "-"): headers[k] for k in headers}
            )
            response = connection.getresponse()
            answer = response.read().decode()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, json.loads(answer) if is_json else answer

    return request


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_two_curl_lines_work_as_typed(cluster, up, drive):
    samples = cluster.subscribe()
    replay = cluster.replays.start(drive, paused=True, rate="unlimited")
    for path, body in (
        ("inject/delay", '{"channel":"cam0","delay_us":50000}'),
        ("inject/fault", '{"channel":"lidar0","type":"z_zero"}'),
    ):
        url = f"http://localhost:{urlsplit(up.metrics_url).port}/{path}"
        command = ["curl", "--noproxy", "*", "-X", "POST", url, "-d", body]
        answer = subprocess.run(command, capture_output=True, check=True).stdout
        assert json.loads(answer).items() >= json.loads(body).items()
    replay.resume()
    taken = to_the_end(samples)
    first = taken.index(on("cam0", taken)[0])
    assert (taken[first - 1].sequence, len(flagged(on("cam0", taken)))) == (10, 20)
    assert not any(sample.array()["z"].any() for sample in on("lidar0", taken))


def test_all_of_a_replay_can_be_done_over_rest(cluster, drive, call):
    samples = cluster.subscribe("imu")
    job = {"name": "web", "recording": drive, "channels": ["imu"], "paused": True}
    assert call("POST", "/replays", job) == (200, {"name": "web"})
    assert call("POST", "/replays", job)[0] == 409
    assert [status["paused"] for status in call("GET", "/replays")[1]] == [True]
    assert call("POST", "/replays/web/seek", {"to_s": 0.5})[1]["position_ns"] == 100_500_000_000
    assert call("POST", "/replay/step", {"count": 2})[1]["position_s"] == 0.505
    assert call("POST", "/replays/web/rate", {"rate": "unlimited"})[1]["rate"] == "unlimited"
    assert call("POST", "/inject/outage", {"channel": "imu"})[1]["id"] == 1
    call("POST", "/replays/web/faults", {"channel": "imu", "type": "outage", "start_s": 0.52})
    assert 'sensorloop_replay_faults{name="web",service="replay"} 2' in call("GET", "/metrics")[1]
    assert call("DELETE", "/inject/1")[0] == 200
    assert [fault["id"] for fault in call("GET", "/inject")[1]] == [2]
    assert call("POST", "/replays/web/resume")[1]["paused"] is False
    assert sequences(to_the_end(samples)) == [100, 101, 102, 103]
    assert call("DELETE", "/replays/web")[1]["faults"][1]["samples"] == 96
    assert call("GET", "/replay/report")[1]["verdict"] == "untimed"


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://page.example"},
        {"Origin": "null"},
        {"Referer": "http://page.example/"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Host": "page.example:8080"},
    ],
)
def test_requests_from_a_web_page_are_refused(cluster, drive, call, headers):
    replay = cluster.replays.start(drive, paused=True)
    assert call("POST", "/inject/outage", {"channel": "imu"}, **headers)[0] == 403
    assert call("GET", "/replays", **headers)[0] == 403
    assert not replay.status().faults


def test_a_bad_request_gets_a_status_and_its_cause(cluster, drive, call):
    assert call("POST", "/inject/drop", {"channel": "imu"}) == (
        404,
        {"error": "no replay is running"},
    )
    cluster.replays.start(drive, paused=True)
    for path, body, status, cause in (
        ("/inject/delay", "channel=cam0", 400, "not JSON"),
        ("/inject/delay", "[" * 100_000, 400, "not JSON"),
        ("/inject/delay", {"channel": "imu", "delay_us": 10**400}, 400, "too large"),
        ("/inject/delay", {"\ud800": 1}, 400, "the fault"),
        ("/inject/delay", "[]", 400, "a JSON object"),
        ("/inject/delay", {"channel": 5, "self": 1}, 400, "the fault"),
        ("/inject/delay", {"channel": "imu", "type": "drop"}, 400, "the path says"),
        ("/inject/fault", {"channel": "cam0", "type": "z_zero"}, 400, "not points"),
        ("/inject/fault", {"channel": "cam9", "type": "drop"}, 404, "no channel"),
        ("/replay/seek", {}, 400, "needs to_s"),
        ("/replay/rate", {"rate": "fast"}, 400, "fast"),
        ("/replay/step", {"count": -1}, 400, "count"),
        ("/replays/other/pause", None, 404, "no replay called 'other'"),
        ("/replays", {"recording": "../config.yaml"}, 400, "outside the data folder"),
        ("/replays", {"recording": drive, "name": ["x"]}, 400, "name"),
        ("/nowhere", None, 404, "no POST /nowhere"),
    ):
        answer = call("POST", path, body)
        assert (answer[0], cause in answer[1]["error"]) == (status, True), answer
    assert call("POST", "/inject/drop", Content_Length=str(1 << 30))[0] == 413
