from typing import Any

KVCache = Any
attend_paged: Any = None
