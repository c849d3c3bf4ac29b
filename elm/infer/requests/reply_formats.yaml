# How models write reasoning and tool calls. A format applies where the chat template holds its `marker`, and always
# if it has none. `calls` are fields of transformers' response templates; `reasoning` and `skip` are made into such fields.
# Patterns repeat a bounded number of times, since a match that is still open is searched again with each token.

# The first that applies is the model's. `answer` is what the model writes after `close`, before its answer.
reasoning:
  - marker: "<|channel|>analysis"  # gpt-oss
    open: "<|channel|>analysis<|message|>"
    open_pattern: '(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>'
    close: "<|end|>"
    answer: "<|start|>assistant<|channel|>final<|message|>"
    answer_at_once: "<|channel|>final<|message|>"
  - marker: "to=self"  # Muse
    open: " to=self<|message|>"
    open_pattern: '(?:\A|<\|start\|>assistant) ?to=self<\|message\|>'
    close: "<|eom|>"
    answer: "<|start|>assistant to=user<|message|>"
    answer_at_once: " to=user<|message|>"
  - {marker: "<channel|>", open: "<|channel>thought", close: "<channel|>"}  # Gemma 4
  - {marker: "[THINK]", open: "[THINK]", close: "[/THINK]"}  # Mistral
  - {marker: "seed:think", open: "<seed:think>", close: "</seed:think>"}
  - {marker: "<|inner_prefix|>", open: "<|inner_prefix|>", close: "<|inner_suffix|>"}  # Apertus
  - {marker: "<|START_THINKING|>", open: "<|START_THINKING|>", close: "<|END_THINKING|>"}  # Command R7B
  - {marker: "think>", open: "<think>", close: "</think>"}
  # A fine-tune may have learned what its template does not know.
  - {open: "<think>", close: "</think>"}

# An XML value is not escaped, and may hold a closing tag. So a value ends at the last closer before the next argument,
# and a call ends at a closer that follows an argument, or that is followed by what follows a call.
calls:
  hermes:
    open_pattern: '<tool_call>\s{0,16}(?=[{\[])'
    close: "</tool_call>"
    content: json
  mistral_list:
    open_pattern: '\[TOOL_CALLS\]\s{0,16}(?=[{\[])'
    close_pattern: '(?=\[TOOL_CALLS\])'
    content: json
  mistral:
    marker: "[TOOL_CALLS]"
    open_pattern: '\[TOOL_CALLS\](?P<name>[\w.-]{1,128})(?:\[CALL_ID\]\w{1,32})?(?:\[ARGS\]|(?=\{))'
    close_pattern: '(?=\[TOOL_CALLS\])'
    content: json
  qwen_xml:
    marker: "<function="
    open_pattern: '(?:<(?:seed:)?tool_call>\s{0,16})?<function=(?P<name>[^>\n]{1,128})>'
    close_pattern: '(?<=(?:</parameter>|<function=[^>\n]{1,128}>)\s{0,48}|\} {0,16})</function>|</function>(?=\s{0,48}(?:</(?:seed:)?tool_call>|<function=|\Z))|(?<=</parameter>\s{0,48})</(?:seed:)?tool_call>'
    content: xml-inline
    content_args:
      tag_pattern: '<parameter=(?P<key>[^>\n]{1,256})>\n?(?P<value>.*?)\n?(?:</parameter>(?!(?:(?!<parameter=).)*?</parameter>)|(?<=\n)(?=<parameter=[^>\n]{1,256}>\n)|\Z)'
  glm:
    marker: "<arg_key>"
    open_pattern: '<tool_call>\s{0,16}(?P<name>[\w.-]{1,128})(?=[\s<])'
    close_pattern: '(?<=(?:</arg_value>|<tool_call>\s{0,16}[\w.-]{1,128})\s{0,48})</tool_call>|</tool_call>(?=\s{0,16}(?:<tool_call>|\Z))'
    content: xml-inline
    content_args:
      tag_pattern: '<arg_key>(?P<key>[^<]{1,256})</arg_key>\s*<arg_value>(?P<value>.*?)(?:</arg_value>(?!(?:(?!<arg_key>).)*?</arg_value>)|\Z)'
  deepseek_v3:
    marker: "<｜tool▁call▁begin｜>"
    open_pattern: '<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>[\w.-]{1,128})\n```json'
    close_pattern: '```\s{0,4}<｜tool▁call▁end｜>'
    content: json
  deepseek_v3_1:
    marker: "<｜tool▁call▁begin｜>"
    open_pattern: '<｜tool▁call▁begin｜>(?P<name>[\w.-]{1,128})<｜tool▁sep｜>\s{0,4}(?=\{)'
    close: "<｜tool▁call▁end｜>"
    content: json
  deepseek_dsml:
    marker: "｜DSML｜"
    open_pattern: '<｜DSML｜ ?invoke name="(?P<name>[^"]{1,128})">'
    close_pattern: '</｜DSML｜ ?invoke>'
    content: xml-inline
    content_args:
      tag_pattern: '<｜DSML｜ ?parameter name="(?P<key>[^"]{1,256})" string="(?P<string>\w+)">(?P<value>.*?)(?:</｜DSML｜ ?parameter>(?!(?:(?!<｜DSML｜ ?parameter ).)*?</｜DSML｜ ?parameter>)|\Z)'
      value_parser_by: {group: string, parsers: {"false": {name: json}}}
  invoke:  # MiniMax and Muse
    marker: "invoke name="
    open_pattern: '<(?:atem:)?invoke name="(?P<name>[^"]{1,128})">'
    close_pattern: '(?<=(?:parameter>|">)\s{0,16})</(?:atem:)?invoke>|</(?:atem:)?invoke>(?=\s{0,16}(?:<(?:atem:)?invoke |</(?:minimax|atem):|\Z))'
    content: xml-inline
    content_args:
      tag_pattern: '<(?:atem:)?parameter name="(?P<key>[^"]{1,256})">(?P<value>.*?)(?:</(?:atem:)?parameter>(?!(?:(?!<(?:atem:)?parameter ).)*?</(?:atem:)?parameter>)|\Z)'
  gemma4:
    marker: "<tool_call|>"
    open_pattern: '<\|tool_call>call:(?P<name>[\w.:-]{1,128})(?=\{)'
    close: "<tool_call|>"
    content: json
    content_args: {unquoted_keys: true, string_delims: [['<|"|>', '<|"|>']]}
  lfm2:
    marker: "<|tool_"
    open: "<|tool_call_start|>"
    close: "<|tool_call_end|>"
    content: python-call-list
  llama4:
    marker: "<|header_start|>"
    open_pattern: '(?:\A\s{0,16}|<\|python_start\|>)(?=\[[\w.-]{1,128}\()'
    close: "<|python_end|>"
    content: python-call-list
  olmo3:
    marker: "<function_calls>"
    open: "<function_calls>"
    close: "</function_calls>"
    content: python-call-list
    content_args: {one_on_each_line: true}  # elm's own
  gpt_oss:  # The recipient comes before the channel in the template, and the model may write it after.
    marker: "<|channel|>analysis"
    open_pattern: '(?:\A|<\|start\|>assistant)(?:<\|channel\|>\w{1,16})? ?to=(?:functions\.)?(?P<name>[\w.-]{1,128})(?:<\|channel\|>\w{1,16})? ?(?:<\|constrain\|>)?\w{0,16}<\|message\|>'
    close: ["<|call|>", "<|end|>"]
    content: json
  kimi:  # Its template writes a call's id in place of its name.
    marker: "<|tool_call_argument_begin|>"
    open_pattern: '<\|tool_call_begin\|>\s{0,4}(?P<id>(?:functions\.)?(?P<name>[\w.-]{1,128}):\d{1,8})\s{0,4}<\|tool_call_argument_begin\|>'
    close: "<|tool_call_end|>"
    content: json
    transform: {id: "{id}", function: {name: "{name}", arguments: "{content}"}}
  granite:  # And Phi-4-mini
    marker: "<|tool"
    open_pattern: '<\|tool_call\|>\s{0,16}(?=[{\[])'
    close: "<|/tool_call|>"
    content: json
  nemotron: {marker: "<TOOLCALL>", open: "<TOOLCALL>", close: "</TOOLCALL>", content: json}
  command_r7b: {marker: "<|START_ACTION|>", open: "<|START_ACTION|>", close: "<|END_ACTION|>", content: json}
  apertus: {marker: "<|tools_prefix|>", open: "<|tools_prefix|>", close: "<|tools_suffix|>", content: json}

# Markup around the content or the calls. `with_tools` is skipped only where calls are read.
skip:
  - {marker: "<function=", pattern: '</(?:seed:)?tool_call>', with_tools: true}
  - {marker: "<｜tool▁call▁begin｜>", pattern: '<｜tool▁calls▁begin｜>|<｜tool▁calls▁end｜>', with_tools: true}
  - {marker: "｜DSML｜", pattern: '</?｜DSML｜ ?(?:function_|tool_)?calls>', with_tools: true}
  - {marker: "invoke name=", pattern: '</?(?:minimax:tool_call|atem:function_calls)>', with_tools: true}
  - marker: "<|tool_call_argument_begin|>"
    pattern: '<\|tool_calls_section_begin\|>|<\|tool_calls_section_end\|>'
    with_tools: true
  - marker: "<|channel|>analysis"
    pattern: '(?:<\|start\|>assistant)?<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w{1,16})?<\|message\|>|<\|end\|>'
  - {marker: "to=self", pattern: '(?:\A|<\|start\|>assistant) ?to=(?!self<)[\w.-]{1,128}<\|message\|>|<\|eom\|>'}
  - {marker: "<|START_RESPONSE|>", pattern: '<\|START_RESPONSE\|>|<\|END_RESPONSE\|>'}
  # Granite 3, ERNIE and Hunyuan wrap an answer that follows reasoning.
  - {marker: "<response>", pattern: '(?<=</think>\s{0,16})<response>|\s{0,2}</response>\s{0,2}\Z'}
  - {marker: "<answer>", pattern: '(?<=(?:\A|</think>)\s{0,16})<answer>|\s{0,2}</answer>\s{0,2}\Z'}
