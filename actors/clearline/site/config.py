"""Every key of the site file. The comment on a field is its entry in the reference."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from clearline.bundles.facts import CPU, CUDA, GpuSpeedUp, Provider
from clearline.records import Document, Positive
from clearline.vision.limits import IMAGE_SUFFIXES
from clearline.vision.rule_types import DecisionRules

Token = Annotated[str, Meta(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*\Z", max_length=64)]
Digest = Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0, le=10**12)]
Amount = Annotated[Positive, Meta(le=10**12)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Duration = Annotated[float, Meta(gt=0, le=1e9)]
Percent = Annotated[int, Meta(ge=1, le=100)]
Priority = Annotated[int, Meta(ge=0, le=1000)]
Action = Literal["archive", "quarantine", "delete", "retainInPlace"]
ReadinessMode = Literal["cameraSidecar", "cameraStatus", "marker", "stability"]
Scheme = Literal["s3", "https", "file"]

IMAGE_GLOBS = ("**/*.{" + ",".join(IMAGE_SUFFIXES) + "}",)


class Secret(Document, frozen=True, omit_defaults=True):
    """Where a secret is kept: give one of the two. It is read on use and never shown."""

    env: str | None = None  # an environment variable
    file: Path | None = None  # a file


class Paths(Document, frozen=True):
    state: Path = Path("state")  # holds the ledger, the model cache and staging
    state_db: Path | None = None  # the ledger; default `ledger.db` in the state directory
    model_cache: Path | None = None  # bundles by digest; default `models` there
    staging: Path | None = None  # copies of triggered images; default `staging` there

    @property
    def ledger(self) -> Path:
        return self.state_db or self.state / "ledger.db"

    @property
    def cache(self) -> Path:
        return self.model_cache or self.state / "models"

    @property
    def staged(self) -> Path:
        return self.staging or self.state / "staging"


class Runtime(Document, frozen=True):
    providers: tuple[Provider, ...] = ()  # in order; default CUDA, then CPU if `allowCpuOnly`
    required_provider: Provider | UnsetType | None = UNSET  # default CUDA, unless `allowCpuOnly`
    allow_cpu_only: bool = False  # run on the CPU of each node that has no GPU
    cpu_cells: Amount = 1  # CPU cells on each such node
    executor_cells_per_gpu: Literal[1] = 1  # always one
    load_concurrency_per_gpu: Amount = 1  # models that a cell may be loading at once
    gpu_speed_ups: tuple[GpuSpeedUp, ...] = ()  # none of them has run on a real card

    @property
    def wanted(self) -> tuple[Provider, ...]:
        return self.providers or ((CUDA, CPU) if self.allow_cpu_only else (CUDA,))

    @property
    def required(self) -> Provider | None:
        if self.required_provider is UNSET:
            return None if self.allow_cpu_only else CUDA
        return self.required_provider


class GpuSettings(Document, frozen=True):
    devices: tuple[str, ...] | None = None  # ordinals or UUIDs; default every GPU that Ray has
    resident_memory_budget_percent: Percent = 80  # of the device; of host memory for CPU cells
    reserve_mib: Count = 2048  # free memory that no load may take; for CPU cells at most a tenth


class SchedulerSettings(Document, frozen=True):
    max_batch_size: Amount = 32  # jobs in one batch
    max_batch_latency_ms: Count = 0  # how long a batch may wait to fill
    max_resident_models: Amount | None = None  # a cap for each cell, beside the memory budget
    hot_ttl_secs: Seconds = 120  # after this wait, a cold lane displaces a busy model
    min_residency_secs: Seconds | None = None  # default ten times the reload time, at most 15
    max_attempts: Amount = 5  # tries before a transient failure becomes final
    retry_backoff_secs: Duration = 2  # the first delay; it doubles, with jitter
    max_retry_backoff_secs: Duration = 300  # the longest delay
    queue_age_warning_secs: Duration = 300  # an older job marks its route degraded
    max_restarts: Count = 5  # a cell that restarts more often within the window stays down
    restart_window_secs: Duration = 300  # that window
    batch_timeout_secs: Duration = 60  # a cell that owes a batch and is silent this long restarts
    load_timeout_secs: Duration = 600  # likewise for loading a model
    leased_memory_percent: Percent = 50  # the share of a cell that clients' models may hold


class Discovery(Document, frozen=True):
    rescan_secs: Duration = 60  # between walks of each spool, whatever notifications say
    debounce_ms: Count = 500  # quiet time before a walk that a changed directory prompts
    root_timeout_secs: Duration = 10  # a root that is silent this long counts as hung


class Publish(Document, frozen=True):
    confirmation_timeout_secs: Duration = 10  # for the broker's acknowledgement of one attempt
    max_attempts: Amount = 100  # counted only while connected
    outbox_capacity: Amount = 100_000  # unconfirmed results at which intake pauses
    outbox_reserve_budget_mib: Amount = 256  # their total size at which intake pauses


class TrustedKey(Document, frozen=True):
    key_id: Text  # as a manifest's `keyId` names it
    public_key: str | Secret  # Ed25519, as PEM, DER, base64 or hex


class Signing(Document, frozen=True):
    required: bool = False  # refuse a bundle that no trusted key signed
    trusted_keys: tuple[TrustedKey, ...] = ()  # the keys to trust


class ModelSources(Document, frozen=True):
    allowed_schemes: tuple[Scheme, ...] = ("s3", "https", "file")  # `file` covers bare paths
    allowed_uri_prefixes: tuple[str, ...] = ()  # empty allows any; redirects must match too
    verify_tls: bool = True  # check the server's certificate
    ca_file: Path | None = None  # certificates to trust in place of the system's


class Activation(Document, frozen=True):
    require_warmup: bool = True  # a cell must load the model before a route switches to it
    retain_for_rollback: bool = True  # keep the model that it replaces in the cache


class ModelEntry(Document, frozen=True):
    id: Text  # the site's own name for the model
    uri: Text  # an archive or directory, `https://` or `s3://`
    version: str | None = None  # if given, the bundle's must match
    digest: Digest | None = None  # if given, the bundle's must match; needed for a download
    credentials: Secret | None = None  # a JSON object for the download
    pinned: bool = False  # never evicted
    activation: Activation = Activation()

    @property
    def reference(self) -> str:
        return f"{self.id}@{self.version}" if self.version else self.id


class Readiness(Document, frozen=True):
    mode: ReadinessMode  # what proves that a file is finished
    quiet_secs: Duration = 5  # `stability`: how long size and time must stand still
    grace_secs: Seconds = 60  # `stability`: how long an undecodable file stays for its writer
    marker_suffix: Text = ".done"  # `marker`: appended to the image's whole name


class Camera(Document, frozen=True):
    instance: Token  # the camera's name on the bus
    component: Token = "camera-adapter"  # the component that hosts it
    subscribe_announcements: bool = True  # start on the camera's hint
    reconcile_capture_status_secs: Seconds = 30  # between sweeps of its catalog; 0 is never


class SpoolSource(Document, frozen=True, tag_field="kind", tag="spool"):
    root: Path  # the directory to watch
    readiness: Readiness
    include: tuple[str, ...] = IMAGE_GLOBS  # case-insensitive globs on the relative path
    exclude: tuple[str, ...] = ()  # wins over `include`
    camera: Camera | None = None
    node: str | None = None  # the address or host name that has the files; default the head


class TriggerSource(Document, frozen=True, tag_field="kind", tag="trigger"):
    subscribe: tuple[str, ...] = ()  # MQTT topic filters
    file_root: Path | None = None  # where file references resolve
    inline_staging: Path | None = None  # default a directory for the route in `paths.staging`
    max_inline_bytes: Amount | None = None  # lowers the bus format's own cap
    node: str | None = None  # the address or host name that has the files; default the head


class CompletionDefaults(Document, frozen=True):
    on_success: Action | None = None  # default `archive` with `archiveDir`, else `retainInPlace`
    on_invalid_input: Action | None = None  # default `quarantine`
    on_operational_failure: Action | None = None  # default `retainInPlace`
    on_publish_failure: Literal["retainInPlace"] = "retainInPlace"  # the only safe action
    on_collision: Literal["suffix", "fail"] | None = None  # default `suffix`; never overwrites


class Completion(CompletionDefaults, frozen=True):
    """Once the site file is loaded, every action is filled in."""

    archive_dir: Path | None = None  # where `archive` moves an image, under its relative path
    failed_dir: Path | None = None  # likewise for `quarantine`; unset, the image stays

    @property
    def actions(self) -> set[Action | None]:
        return {self.on_success, self.on_invalid_input, self.on_operational_failure}

    @property
    def mutates(self) -> bool:
        return any(action == "delete" or self.directory_for(action) for action in self.actions)

    def directory_for(self, action: Action | None) -> Path | None:
        """Where the action moves an image, if it does."""
        if action == "archive":
            return self.archive_dir
        return self.failed_dir if action == "quarantine" else None


class DecisionSignal(Document, frozen=True):
    id: Text  # the topic below `data/`
    value: Text  # a JSONPath into the result


class RouteOutputs(Document, frozen=True):
    write_result_sidecar: bool = True  # write `<image>.inference.json`
    decision_signals: tuple[DecisionSignal, ...] = ()  # values mirrored on the bus


class Route(Document, frozen=True):
    id: Token  # the route's name, in results and topics
    model: Text  # a model's `id`, or `id@version`
    source: SpoolSource | TriggerSource
    enabled: bool = True  # false stops intake; accepted jobs finish
    priority: Priority = 0  # each 100 makes a job's wait count once more
    deadline_ms: Amount | None = None  # a job undecided this long after admission is `HOLD`
    decision_rules: DecisionRules | None = None  # in place of the bundle's
    expect_input_every_secs: Duration | None = None  # a longer silence raises an alarm
    reprocess_existing_on_model_change: bool = False  # judge files kept in place again
    outputs: RouteOutputs = RouteOutputs()
    completion: Completion = Completion()

    @property
    def root(self) -> Path:
        """Where its jobs' files are."""
        root = (
            self.source.root if isinstance(self.source, SpoolSource) else self.source.inline_staging
        )
        assert root
        return root

    @property
    def readiness(self) -> Readiness | None:
        return self.source.readiness if isinstance(self.source, SpoolSource) else None

    @property
    def marker_suffix(self) -> bytes | None:
        readiness = self.readiness
        return (
            readiness.marker_suffix.encode() if readiness and readiness.mode == "marker" else None
        )


class Bus(Document, frozen=True):
    url: Text  # `mqtt://host:port` or `mqtts://host:port`
    device: str | None = None  # this site in topics; default the site's name
    format: Literal["edgecommons", "json"] = "edgecommons"  # protobuf envelopes or plain JSON
    site: str | None = None  # a level before `device` in every topic
    client_id: str | None = None  # names the persistent session; default from `device`
    username: str | Secret | None = None  # for the broker
    password: str | Secret | None = None  # for the broker
    ca_file: Path | None = None  # certificates to trust in place of the system's
    cert_file: Path | None = None  # the client's certificate
    key_file: Path | None = None  # its private key
    tags: dict[str, str] = {}  # sent in every envelope
    state_every_secs: Duration = 5  # between state messages
    metrics_every_secs: Duration | None = None  # between metric messages; unset, none are sent

    @property
    def max_inline_bytes(self) -> int:
        return 16 * 2**20 if self.format == "json" else 64 * 2**10


class Retention(Document, frozen=True):
    ledger_days: Duration = 90  # finished jobs and their results
    staging_days: Duration = 7  # copies of triggered images that stay in staging
    archive_days: Duration | None = None  # archived images and evidence; unset, kept for ever
    min_free_disk_mib: Count = 256  # with less free beside the ledger, intake pauses


class SiteConfig(Document, frozen=True):
    """Once the site file is loaded, `name` is filled in and every path is absolute."""

    name: str = ""  # default the file's stem
    paths: Paths = Paths()
    runtime: Runtime = Runtime()
    gpu: GpuSettings = GpuSettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    discovery: Discovery = Discovery()
    bus: Bus | None = None
    publish: Publish = Publish()
    signing: Signing = Signing()
    model_sources: ModelSources = ModelSources()
    retention: Retention = Retention()
    completion_defaults: CompletionDefaults = CompletionDefaults()
    models: tuple[ModelEntry, ...] = ()
    routes: tuple[Route, ...] = ()

    def models_named(self, reference: str) -> list[ModelEntry]:
        """Exactly one for each route's `model`, once the site file is loaded."""
        return [entry for entry in self.models if reference in (entry.id, entry.reference)]
