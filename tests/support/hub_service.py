"""A stand-in for the AI Hub service on loopback, for the real qai-hub client to talk to.

    with HubService() as hub:
        hub.runners["compile"] = lambda job: hub.finish(job, b"...", "QNN_CONTEXT_BINARY")
        subprocess.run(..., env={**os.environ, **hub.environment(tmp_path)})

A job runs `runners[kind](job)` when it is submitted, and shows as running for as long as its kind
is in `held`. An exception in a runner fails the job. To serve more, subclass it and mark methods
with `@route`.
"""

import email.parser
import email.policy
import itertools
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from qai_hub import public_api_pb2 as pb

from npu_assets.config.chips import all_chips

TOKEN = "loopback-secret-token"
API = "/api/v1/"
_SUFFIXES = {
    pb.MODEL_TYPE_QNN_DLC: ".dlc",
    pb.MODEL_TYPE_QNN_CONTEXT_BINARY: ".bin",
    pb.MODEL_TYPE_TFLITE: ".tflite",
}


def route(method, pattern):
    """Serve `pattern` by `method(request, *groups)`, which returns a message, bytes or a status."""

    def mark(function):
        function.route = (method, re.compile(pattern))
        return function

    return mark


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes


@dataclass
class Fault:
    """Spoil `times` requests that match "METHOD path": with a status, or by a "cut" halfway."""

    pattern: str
    effect: int | str
    times: int = 1
    after_handling: bool = False


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        request = Request(self.command, url.path, parse_qs(url.query), self.headers, body)
        status, headers, content, cut = self.server.service.respond(request)
        try:
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(content)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content[: len(content) // 2] if cut else content)
        except ConnectionError:
            pass  # a test killed the client

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = _serve


class LoopbackServer:
    """Routes, faults, a log of requests, and `files` served under /files/ with ranges."""

    def __init__(self):
        self.files, self.faults, self.requests = {}, [], []
        self.lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def dispatch(self, request):
        for owner in type(self).__mro__:
            for name, function in vars(owner).items():
                method, pattern = getattr(function, "route", (None, None))
                if method == request.method and (found := pattern.fullmatch(request.path)):
                    return getattr(self, name)(request, *found.groups())
        return 404

    def respond(self, request):
        with self.lock:
            self.requests.append(request)
            line = f"{request.method} {request.path}"
            fault = next((f for f in self.faults if f.times and re.search(f.pattern, line)), None)
            if fault:
                fault.times -= 1
            if fault and fault.effect != "cut":
                if fault.after_handling:
                    self.dispatch(request)
                return fault.effect, {}, b"", False
            reply = self.dispatch(request)
        if isinstance(reply, int):
            reply = reply, {}, b""
        elif isinstance(reply, bytes):
            reply = 200, {}, reply
        elif not isinstance(reply, tuple):
            reply = 200, {"Content-Type": "application/x-protobuf"}, reply.SerializeToString()
        return *reply, bool(fault)

    @route("GET", "/files/(.+)")
    def get_file(self, request, name):
        if name not in self.files:
            return 404
        content = self.files[name]
        headers = {"ETag": f'"{hash(content):x}"'}
        ranged = re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", ""))
        if not ranged or request.headers.get("If-Range", headers["ETag"]) != headers["ETag"]:
            return 200, headers, content
        if (start := int(ranged[1])) >= len(content):
            return 416, {"Content-Range": f"bytes */{len(content)}"}, b""
        headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return 206, headers, content[start:]

    @route("PUT", "/files/(.+)")
    def put_file(self, request, name):
        self.files[name] = request.body
        return 200, {"ETag": '"stored"'}, b""

    @route("POST", "/files/(.+)")
    def post_form(self, request, name):
        head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
        form = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + request.body)
        self.files[name] = list(form.iter_parts())[-1].get_payload(decode=True)
        return 204


def kind_of(job):
    """ "compile", "link" or "inference"."""
    return re.sub("Job$", "", type(job).__name__).lower()


def id_of(job):
    return getattr(job, f"{kind_of(job)}_job_id")


class HubService(LoopbackServer):
    """`models`, `datasets`, `jobs` and `results` hold messages by id; `files`, their content."""

    def __init__(self):
        super().__init__()
        self.models, self.datasets, self.jobs, self.results = {}, {}, {}, {}
        self.runners, self.held = {}, set()
        self.qairt_versions = ["2.50", "2.51"]
        self.devices = [
            pb.Device(
                name=chip.hub_device,
                os="1",
                attributes=[
                    *(f"framework:{name}" for name in ("qnn", "onnx", "tflite")),
                    f"chipset:{chip.hub_chipset}",
                    f"hexagon:v{chip.hexagon}",
                    f"soc-model:{chip.soc_model}",
                ],
            )
            for chip in all_chips()
            if chip.hub_device
        ]
        self._numbers = itertools.count(1)

    def environment(self, folder, token=TOKEN, verbose=True):
        """Write a client.ini into `folder`; return the variables that point the client at it."""
        ini = folder / "client.ini"
        lines = f"api_token = {token}\napi_url = {self.url}\nweb_url = {self.url}\n"
        ini.write_text(f"[api]\n{lines}verbose = {verbose}\n")
        return {"QAIHUB_CLIENT_INI": str(ini), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

    def new_id(self, letter):
        return f"{letter}{next(self._numbers):08}"

    def jobs_of(self, kind):
        with self.lock:
            return [job for job in self.jobs.values() if kind_of(job) == kind]

    def finish(self, job, content, model_type):
        """For runners: make `content` the model that a compile or link job yields."""
        model = self.models[job.target_model.model_id]
        model.model_type = pb.ModelType.Value(f"MODEL_TYPE_{model_type}")
        self.files[model.model_id] = content
        job.target_model.CopyFrom(model)

    def add_dataset(self, content):
        """For runners: store HDF5 `content`, and return its id."""
        key = self.new_id("d")
        self.datasets[key] = pb.Dataset(dataset_id=key, name="outputs", file_upload_complete=True)
        self.files[key] = content
        return key

    def dispatch(self, request):
        if request.path.startswith(API) and request.headers["Authorization"] != f"token {TOKEN}":
            return 401
        return super().dispatch(request)

    @route("GET", API + "devices/")
    def list_devices(self, request):
        names = request.query.get("name")
        attributes = {
            a for listed in request.query.get("attributes", []) for a in listed.split(",")
        }
        found = [
            device
            for device in self.devices
            if (not names or device.name in names) and attributes <= set(device.attributes)
        ]
        selecting = request.query.get("select", ["false"])[0].lower() in ("true", "1")
        return pb.DeviceList(devices=found[:1] if selecting else found)

    @route("GET", API + "frameworks/")
    def list_frameworks(self, request):
        return pb.FrameworkList(
            frameworks=[
                pb.Framework(name="QAIRT", api_version=v, full_version=f"{v}.0.1", api_tags=tags)
                for v, tags in zip(self.qairt_versions, (["default"], ["latest"]), strict=False)
            ]
        )

    @route("POST", API + "models/")
    def create_model(self, request):
        model = pb.Model.FromString(request.body)
        model.model_id = self.new_id("m")
        self.models[model.model_id] = model
        return pb.CreateUpdateResponse(id=model.model_id)

    @route("GET", API + r"models/(\w+)/multipart_upload/")
    def start_upload(self, request, key):
        urls = {"urls": [f"{self.url}/files/{key}"], "upload_id": key, "max_part_size": 1 << 30}
        return pb.FileUploadResponse(multipart_url=urls)

    @route("POST", API + r"models/(\w+)/multipart_upload/")
    def end_upload(self, request, key):
        return pb.CreateUpdateResponse(id=key)

    @route("GET", API + r"(models|datasets)/(\w+)/")
    def get_stored(self, request, table, key):
        return getattr(self, table).get(key, 404)

    @route("GET", API + r"(?:models/(\w+)/download|datasets/(\w+)/download_data)/")
    def locate(self, request, model, dataset):
        suffix = _SUFFIXES.get(self.models[model].model_type, ".onnx") if model else ".h5"
        key = model or dataset
        return pb.FileDownloadResponse(
            url={"url": f"{self.url}/files/{key}", "filename": key + suffix}
        )

    @route("POST", API + "datasets/")
    def create_dataset(self, request):
        dataset = pb.Dataset.FromString(request.body)
        dataset.dataset_id = self.new_id("d")
        self.datasets[dataset.dataset_id] = dataset
        return pb.CreateUpdateResponse(id=dataset.dataset_id)

    @route("GET", API + r"datasets/(\w+)/upload_url/")
    def start_dataset_upload(self, request, key):
        return pb.FileUploadResponse(url={"url": f"{self.url}/files/{key}", "file_field_name": "f"})

    @route("PATCH", API + r"datasets/(\w+)/")
    def end_dataset_upload(self, request, key):
        return pb.CreateUpdateResponse(id=key)

    @route("POST", API + "jobs/")
    def create_job(self, request):
        sent = pb.Job.FromString(request.body)
        job, key = getattr(sent, sent.WhichOneof("job")), self.new_id("j")
        kind = kind_of(job)
        setattr(job, f"{kind}_job_id", key)
        job.creation_time.GetCurrentTime()
        job.user.email = "user@example.com"
        if kind == "compile" and not job.device.name:
            job.device.CopyFrom(job.devices.devices[0])
        for model in job.models.models if kind == "link" else [job.model]:
            model.CopyFrom(self.models[model.model_id])
        if kind != "inference":  # as the real service does, even for a job that will fail
            made = pb.MODEL_TYPE_QNN_DLC if kind == "compile" else pb.MODEL_TYPE_QNN_CONTEXT_BINARY
            target = pb.Model(model_id=self.new_id("m"), model_type=made, producer_id=key)
            self.models[target.model_id] = target
            job.target_model.CopyFrom(target)
        self.jobs[key] = job
        try:
            self.runners[kind](job)
            job.job_state = pb.JOB_STATE_DONE
        except Exception as error:
            job.job_state, job.failure_reason = pb.JOB_STATE_FAILED, str(error)
        return pb.CreateUpdateResponse(id=key, creation_time=job.creation_time)

    @route("GET", API + r"jobs/(\w+)/")
    def get_job(self, request, key):
        if key not in self.jobs:
            return 404
        kind = kind_of(self.jobs[key])
        reply = pb.Job(**{f"{kind}_job": self.jobs[key]})
        if kind in self.held:
            getattr(reply, f"{kind}_job").job_state = pb.JOB_STATE_CREATED
        return reply

    @route("GET", API + r"jobs/(\w+)/result/")
    def get_result(self, request, key):
        return self.results.get(key, 404)

    @route("GET", API + "job_summaries/")
    def list_jobs(self, request):
        reply = pb.JobSummaryList(total_query_count=len(self.jobs))
        for key, job in reversed(self.jobs.items()):
            summary = getattr(reply.job_summaries.add(), f"{kind_of(job)}_job_summary")
            summary.job_id, summary.name, summary.job_state = key, job.name, job.job_state
            summary.device_name = job.device.name
            summary.user.CopyFrom(job.user)
            summary.creation_time.CopyFrom(job.creation_time)
        return reply
