"""What a column's name suggests. Its values have the last word: see roles.py."""

import re
import unicodedata

_SECONDS_PER_UNIT = {
    name: seconds
    for names, seconds in {
        "ns nanoseconds": 1e-9,
        "us \u03bcs usec micros microseconds": 1e-6,
        "ms msec msecs millis milliseconds": 1e-3,
        "s sec secs second seconds": 1.0,
        "min mins minute minutes": 60.0,
        "h hr hrs hour hours": 3600.0,
        "d day days": 86400.0,
    }.items()
    for name in names.split()
}
_SHORT_FOR_MUCH_ELSE = frozenset({"s", "h", "d", "us", "ns", "min"})
_SURE_TIME = frozenset({"time", "times", "timestamp", "date", "datetime"})
_TIME = _SURE_TIME | {"t", "ts", "elapsed", "unix", "utc", "clock", "onset", "week"}
CALENDAR = frozenset({"year", "quarter", "month", "day", "hour", "minute", "second"})
_FRAME_NUMBER = re.compile(
    r"(frames?|sample|step|tstep|timestep|tick|bin)(_?(id|index|idx|num|number|no))?"
)
_ROW_NUMBER = re.compile(r"|(index|idx|row|unnamed)(_?(id|index|number|no|\d+))?")
_NUMBERED = r"(_?(id|no|nr|num|number|index|idx|code|name))?"
_SUBJECT = re.compile(
    r"(subject|subj|sub|participant|ppt|pp|pid|sid|uid|speaker|talker|patient|person|user|animal"
    rf"|individual|mouse|rat|bird|fly|worm|fish|monkey|device|vehicle|ticker){_NUMBERED}"
)
_REPETITION = re.compile(
    r"(seq|sequence|series|trial|run|session|block|utterance|utt|recording|take|track|trajectory"
    rf"|episode|epoch|burst|trip|repetition|rep|replicate|file|filename|clip|video){_NUMBERED}"
)
_LABEL = re.compile(
    r"(true_)?(label|labels|class|state|states|regime|behaviou?r|condition|phase|stage|category"
    rf"|annotation|truth|notes?|comments?|task|activity){_NUMBERED}"
)


def column_key(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return "_".join(plain.replace("-", " ").replace("_", " ").split())


def spelling_key(name: str) -> str:
    """The same for two ways of typing one subject's name."""
    return unicodedata.normalize("NFKC", name).casefold().strip(".")


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", column_key(spaced).replace("time_stamp", "timestamp"))


def seconds_per_unit(name: str) -> float | None:
    """0.001 for a name such as `time (ms)`, and None if the name gives no unit."""
    return next((_SECONDS_PER_UNIT[w] for w in _words(name)[::-1] if w in _SECONDS_PER_UNIT), None)


def is_surely_time(name: str) -> bool:
    """`time` or `date`, with or without a unit."""
    words = [word for word in _words(name) if word not in _SECONDS_PER_UNIT]
    return len(words) == 1 and words[0] in _SURE_TIME


def may_be_time(name: str) -> bool:
    """Also `t`, `unix_time` and `seconds`, and so `reaction_time` too."""
    words = _words(name)
    if len(words) == 1 and words[0] in (CALENDAR | _SECONDS_PER_UNIT.keys()) - _SHORT_FOR_MUCH_ELSE:
        return True
    return not _TIME.isdisjoint(words)


def may_number_frames(name: str) -> bool:
    return bool(_FRAME_NUMBER.fullmatch("_".join(_words(name))))


def may_number_rows(name: str) -> bool:
    return bool(_ROW_NUMBER.fullmatch("_".join(_words(name))))


def may_name_repetitions(name: str) -> bool:
    """`trial`, `run`, `track_id` and the like."""
    return bool(_REPETITION.fullmatch("_".join(_words(name))))


def may_name_subjects(name: str) -> bool:
    """`participant`, `subj` and the like, and any other identifier."""
    words = _words(name)
    if may_name_repetitions(name) or may_number_frames(name) or may_be_label(name):
        return False
    return bool(_SUBJECT.fullmatch("_".join(words))) or words[-1:] in (["id"], ["identifier"])


def may_be_label(name: str) -> bool:
    return bool(_LABEL.fullmatch("_".join(_words(name))))
