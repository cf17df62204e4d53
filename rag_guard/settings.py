"""The guard's settings: keyword arguments, then `RAG_GUARD_*`, then `rag_guard.toml`."""

from __future__ import annotations

import difflib
import inspect
import json
import os
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    DirectoryPath,
    Field,
    InstanceOf,
    IPvAnyNetwork,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    TomlConfigSettingsSource,
)

from rag_guard._util import locations
from rag_guard.errors import ConfigError
from rag_guard.privacy.masking import Masker
from rag_guard.types.alerts import DEFAULTS, Alert, Rule, with_defaults
from rag_guard.types.assessment import Scorer, Share
from rag_guard.types.exchange import Model
from rag_guard.types.record import Record
from rag_guard.types.sinks import Sink

_PREFIX = "RAG_GUARD_"
# Nobody is waiting for the answer, and a score must not depend on how busy the machine is.
_OFFLINE_DEADLINE = 300.0
# Kubernetes gives every pod such variables for a service whose name starts with "rag-guard".
_INJECTED = re.compile(r"_SERVICE_(HOST|PORT)|_PORT($|_\d)")
# The rest of such a password would be read as the host, which errors name.
_AT_IN_PASSWORD = re.compile(r"postgres[^:]*://[^:/]*:[^@]*@[^=]*@")
_WEBHOOK = re.compile(r"https?://[\w.:\[\]-]+([/?][!-~]*)?", re.ASCII)
_HOST_NAME = re.compile(r"[\w.-]+|\[?[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*\]?", re.ASCII)
_TRACE_IDS = r"\{(?:id|trace_id|observation_id|session_id|run_id)\}"
_TRACE_URL = re.compile(rf"https?://[\w.:\[\]-]+[/?#](?:[^\s{{}}]|{_TRACE_IDS})*", re.ASCII)

OnBlock = Literal["fallback", "trim", "retry", "raise"]
Threshold = Share | dict[str, Share] | None


class TagThresholds(Model):
    """The thresholds for answers with one tag."""

    flag_at: Threshold = None
    block_at: Threshold = None


class Prices(Model):
    """What the judge's provider charges, in dollars per million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    embedding: float | None = Field(None, ge=0)


class Settings(BaseSettings):
    """Every setting of a `Guard`."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    settings_file: Path | None = None
    """The settings file, if it is not the nearest `rag_guard.toml`. Give it as
    `RAG_GUARD_SETTINGS_FILE`, so that the commands follow it too. Once loaded, it is the file that
    was read.
    """
    name: str = Field("default", min_length=1, max_length=100)
    """Separates the records, queue and jobs of guards that share a store."""
    mode: Literal["enforce", "observe"] = "enforce"
    """`"observe"` records the same decisions, but always serves the original answer."""

    inline: Annotated[tuple[str | InstanceOf[Scorer], ...], NoDecode] = ("quick",)
    """The scorer, or list of tiers, that runs before serving. `quick` always runs first. Each is
    `"quick"`, `"local"`, `"hf:<repository or folder>"`, `"openai:<model>"`, `"module:object"`, the
    name of an entry point, or a `Scorer`.
    """
    background: Annotated[tuple[str | InstanceOf[Scorer], ...], NoDecode] = ()
    """The scorer, or list of tiers, that runs after serving. The choices are those of `inline`."""
    sample_rate: Share = 0.1
    """The share of passed answers that are scored in the background. An undecided answer is four
    times as likely to be drawn as another.
    """
    always_score: Callable[[Record], bool] | None = None
    """Picks answers that are always scored in the background. It runs within the `deadline`."""
    deadline: float = Field(3.0, gt=0)
    """Seconds for one inline check, including masking and the wait behind other checks. Loading a
    model and `regenerate` do not count. With an inline judge or `hf:`, the default is 20.
    """
    local_model: DirectoryPath | None = None
    """A folder with your own English model for `local`: `model.onnx`, `tokenizer.json`, and a
    `config.json` that names an `entailment` label. Calibrate it before use.
    """
    learned: Path | None = None
    """A file of `rag-guard learn`, which weighs anew what the inline tiers before any judge found.
    It holds its own thresholds, which only a mapping such as `{ learned = 0.6 }` overrides.
    """

    judge_budget_tokens: int | None = Field(None, ge=0)
    """The judge's tokens per UTC day, over all processes that share the store and the `name`."""
    judge_budget_usd: float | None = Field(None, ge=0)
    """The same limit in dollars. It needs `judge_prices`."""
    judge_prices: Prices | None = None
    """Dollars per million tokens, under the keys `input`, `output` and `embedding`."""
    judge_repeats: int = Field(1, ge=1, le=9)
    """How many times the judge is asked. Disagreement is queued for review."""
    judge_min_risk: Share | None = None
    """Sends the judge only the answers that did not pass, or that have at least this risk."""
    embedding_model: str | None = Field(None, min_length=1)
    """The model at the judge's endpoint that measures `answer_relevancy` in evaluations."""

    min_length: int | None = Field(None, ge=0)
    """Flags an answer with fewer characters."""
    max_length: int | None = Field(None, ge=1)
    """Flags an answer with more characters."""
    format: type[BaseModel] | re.Pattern[str] | None = None
    """Blocks an answer that is not valid JSON for this model, or in which this pattern is not
    found.
    """
    off_topic: bool = True
    """Flags an answer that does not address the question, unless a tool was called for it."""

    flag_at: Threshold = None
    """The risk from which an answer is flagged: a number for the last inline tier, or a mapping by
    scorer name. Each scorer has a default. A judge gives no risk, and so takes no threshold.
    """
    block_at: Threshold = None
    """The risk from which an answer is blocked, given like `flag_at`."""
    tag_thresholds: dict[str, TagThresholds] = Field(default_factory=dict)
    """Another `flag_at` and `block_at` for answers with a tag. Of several, the strictest apply."""
    min_faithfulness: Share | None = None
    """Flags an answer whose faithfulness, over its decided claims, is lower."""
    min_relevancy: Share | None = None
    """Flags an answer whose relevancy is lower."""
    on_undecided: Literal["pass", "flag", "block"] = "pass"
    """The action for an answer with a claim that no scorer could decide."""
    on_unchecked: Literal["flag", "block"] = "flag"
    """The action when a check fails or is late. `"block"` fails closed."""
    on_block: OnBlock = "fallback"
    """What replaces a blocked answer: the fallback text, its sound sentences, a second attempt, or
    the exception `AnswerBlocked`.
    """
    fallback_text: str = "I'm sorry, I can't give a reliable answer to that from my sources."
    """The text that is served in place of a blocked answer."""
    stream: Literal["sentence", "answer", "after"] = "sentence"
    """What a stream releases: each checked sentence, the whole checked answer, or every token at
    once with the check after it.
    """

    audit_rate: Share = 0.01
    """The chance that a passed answer is drawn for review. Flagged and blocked ones have ten times
    that, and 0 turns audits off. A higher rate acts from the next UTC day.
    """
    audit_share: float = Field(1 / 3, gt=0, le=1)
    """The share of `reviews_per_day` that goes to audits."""
    reviews_per_day: int = Field(300, ge=1)
    """How many answers your team can review in a day."""
    alerts: dict[str, Rule] = Field(default_factory=DEFAULTS.copy)
    """Alert rules by name. A known name changes that rule, `false` removes it, and a new name adds
    one. `alerts = false` removes them all.
    """
    on_alert: Callable[[Alert], object] | None = None
    """Called when an alert starts and when it ends. Rules are evaluated every 30 seconds, by the
    processes that have this or a webhook.
    """
    alert_webhook: SecretStr | None = None
    """A URL that gets each `Alert` as a JSON POST. It is kept out of logs and records."""

    console_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    """The host names, besides loopback, under which the console answers."""
    console_proxies: Annotated[tuple[IPvAnyNetwork, ...], NoDecode] = ()
    """The addresses or networks whose `console_user_header` is trusted. Whatever connects from them
    can name any reviewer.
    """
    console_user_header: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]+$")
    """The header in which a proxy names the reviewer. The proxy must always overwrite it."""
    trace_url: str | None = None
    """The console's link to a trace: a URL with `{trace_id}`, `{observation_id}`, `{session_id}`,
    `{run_id}` or `{id}` in it.
    """

    store: bool = True
    """Whether answers are recorded. Without a store there is no review or background work."""
    database_url: SecretStr | None = None
    """A SQLite or PostgreSQL URL, by default `sqlite:///.rag_guard/store.db`. Write an `@` in the
    password as `%40`. If a connection pooler goes unnoticed, add `?prepare_threshold=None`. An
    empty variable is an error.
    """
    keep_texts_days: float = Field(7, ge=0)
    """How long the texts of passed answers are kept. With 0, only those that a job or a review
    needs are stored.
    """
    redact_key: SecretStr | None = None
    """Turns on the built-in `Masker`. It needs at least 16 characters, and an empty variable is an
    error.
    """
    redact: Callable[[str], str] | None = Field(None, validate_default=True)
    """Masks a text before it is stored or sent to a judge or a sink. If it raises or takes over 30
    seconds, the record is stored without its texts.
    """
    worker: bool | None = None
    """Whether this process does background work. By default it does on SQLite, and does not on
    PostgreSQL.
    """
    max_backlog: int = Field(10_000, ge=1)
    """The number of waiting background scores above which random samples are dropped."""
    on_flag: Callable[[Record], object] | None = None
    """Called in the background, at least once, with the record of each queued answer except audits.
    """
    sinks: Annotated[tuple[str | InstanceOf[Sink], ...], NoDecode] = ()
    """Where scores are sent: `"langfuse"`, `"langsmith"`, `"otel"`, or `Sink` objects."""

    @classmethod
    def load(cls, **given: Any) -> Self:
        """Read all three sources, or raise a `ConfigError` that names the faulty setting."""
        cls._refuse_unknown_variables()
        named = given.pop("settings_file", None)
        file = locations.settings_file(named)
        try:
            settings = cls(settings_file=file, **given)
        except ValidationError as error:
            raise ConfigError(cls._explain(error) + f" (with {file})" * bool(file)) from None
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ConfigError(f"{file} is not valid TOML: {error}") from None
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}") from None
        except SettingsError as error:
            raise ConfigError(str(error)) from None
        # A value that failed to arrive must not send the records to another store.
        needed = {"settings_file": not named, "database_url": settings.store}
        for name in needed.keys() - given.keys():
            if needed[name] and os.environ.get(variable := _PREFIX + name.upper()) == "":
                raise ConfigError(f"{variable} is empty; give it a value, or unset it")
        return settings

    def offline(self, scorer: str | Scorer | Sequence[str | Scorer] | None = None) -> Self:
        """For files and tests: with `scorer` inline, and without what acts on live traffic."""
        inline = tuple(_listed(scorer)) or self.inline
        usual, last = (scorer_name(each[-1]) for each in (self.inline, inline))

        def thresholds(chosen: Settings | TagThresholds) -> dict[str, Any]:
            """A plain number holds only for the scorer that it was chosen for."""
            values = {"flag_at": chosen.flag_at, "block_at": chosen.block_at}
            pin = usual != last
            return {n: {usual: v} if pin and isinstance(v, float) else v for n, v in values.items()}

        by_tag = {tag: TagThresholds(**thresholds(t)) for tag, t in self.tag_thresholds.items()}
        changes = {"inline": inline, "background": (), "sinks": (), "tag_thresholds": by_tag}
        alone = {"learned": None} if scorer else {}
        live = {"always_score": None, "on_flag": None}
        slow = {"deadline": max(self.deadline, _OFFLINE_DEADLINE)}
        return self.model_copy(update=changes | alone | live | slow | thresholds(self))

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        file = init_settings().get("settings_file")
        return init_settings, env_settings, TomlConfigSettingsSource(settings_cls, file)

    @field_validator("local_model", "learned", mode="before")
    @classmethod
    def _beside_the_file(cls, path: Any, info: ValidationInfo) -> Any:
        is_path = isinstance(path, str | os.PathLike)
        return locations.resolve(path, info.data.get("settings_file")) if is_path else path

    @field_validator(
        "inline", "background", "sinks", "console_hosts", "console_proxies", mode="before"
    )
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return _listed(value)

    @field_validator("alerts", mode="before")
    @classmethod
    def _add_default_rules(cls, value: Any) -> Any:
        return with_defaults(value)

    @field_validator("alert_webhook")
    @classmethod
    def _check_webhook(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not _WEBHOOK.fullmatch(url.get_secret_value()):
            raise ValueError("give an http or https URL, with no user name and no spaces")
        return url

    @field_validator("console_hosts")
    @classmethod
    def _check_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(map(_HOST_NAME.fullmatch, hosts)):
            raise ValueError("give host names, with no scheme, port or wildcard")
        return hosts

    @field_validator("trace_url")
    @classmethod
    def _check_trace_url(cls, url: str | None) -> str | None:
        if url and not (_TRACE_URL.fullmatch(url) and "{" in url):
            ids = "{trace_id}, {observation_id}, {session_id}, {run_id} or {id}"
            raise ValueError(f"give an http or https URL with {ids} after its host")
        return url

    @field_validator("database_url")
    @classmethod
    def _check_database_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not url.get_secret_value():
            raise ValueError("it is empty; give a URL, or leave it out")
        if url and _AT_IN_PASSWORD.match(url.get_secret_value()):
            raise ValueError("write an @ in the password as %40")
        return url

    @field_validator("redact")
    @classmethod
    def _mask_with_key(cls, hook: Any, info: ValidationInfo) -> Any:
        key = info.data.get("redact_key")
        if inspect.iscoroutinefunction(hook):
            raise ValueError("give a plain function, not an async one")
        if hook is not None:
            return hook
        # A secret that failed to arrive must not switch masking off.
        if key is None and os.environ.get(f"{_PREFIX}REDACT_KEY") == "":
            raise ValueError(f"{_PREFIX}REDACT_KEY is empty; give it a key, or unset it")
        return None if key is None else Masker(key.get_secret_value())

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if not self.inline:
            raise ValueError('inline is empty; give at least "quick"')
        if "quick" in self.inline[1:]:
            raise ValueError("inline: quick always runs first, so list it first or leave it out")
        if not self.background:
            for name in ("sample_rate", "always_score"):
                if name in self.model_fields_set and getattr(self, name) is not None:
                    raise ValueError(f'{name} needs a scorer: also set background, e.g. "local"')
        if self.judge_budget_usd is not None:
            if self.judge_prices is None:
                raise ValueError("judge_budget_usd needs judge_prices, with input and output")
            if self.embedding_model and self.judge_prices.embedding is None:
                raise ValueError("judge_budget_usd needs an embedding price in judge_prices")
        if bool(self.console_proxies) != bool(self.console_user_header):
            raise ValueError("console_proxies and console_user_header need each other")
        if not self.store:
            for name in ("background", "sinks", "on_flag", "on_alert", "alert_webhook"):
                if getattr(self, name):
                    raise ValueError(f"{name} works from the store, but store is false")
        if self.max_length is not None and (self.min_length or 0) > self.max_length:
            raise ValueError("min_length is above max_length")
        return self

    @classmethod
    def _refuse_unknown_variables(cls) -> None:
        for variable in os.environ:
            if variable.startswith(_PREFIX) and not _INJECTED.search(variable):
                name = variable.removeprefix(_PREFIX).lower().partition("__")[0]
                if name not in cls.model_fields:
                    raise ConfigError(f"{variable}: {cls._unknown(name)}")

    @classmethod
    def _unknown(cls, name: str) -> str:
        close = difflib.get_close_matches(name, cls.model_fields, n=1)
        return "no such setting" + (f"; did you mean {close[0]}?" if close else "")

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        faults: dict[str, list[str]] = {}
        for fault in error.errors():
            name = str(fault["loc"][0]) if fault["loc"] else "settings"
            message = fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "extra_forbidden":
                name = ".".join(map(str, fault["loc"]))
                message = cls._unknown(name)
            faults.setdefault(name, []).append(message)
        return "; ".join(f"{name}: {', or '.join(texts)}" for name, texts in faults.items())


def scorer_name(choice: str | Scorer) -> str:
    return choice if isinstance(choice, str) else choice.name


def _listed(value: Any) -> Any:
    """One value, a list, or a list as a variable or an option spells it."""
    if isinstance(value, str):
        return json.loads(value) if value.startswith("[") else value.replace(",", " ").split()
    return [value] if isinstance(value, Sink | Scorer) else value or ()
