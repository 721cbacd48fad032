//! Settings as they are to be typed, for the messages that offer them.

/// As in `--set data.columns.item=SKU`. A column goes by its position unless its name is sure.
pub(crate) fn set_column(role: &str, names: &[String], column: usize) -> String {
    let name = sure_name(names, column).filter(|name| !["none", "auto"].contains(name));
    set(&format!("data.columns.{role}={}", name.map_or((column + 1).to_string(), yaml)))
}

/// As in `--set 'data.keep.event=[like, purchase]'`.
pub(crate) fn set_values(key: &str, names: &[String], column: usize, values: &[&str]) -> String {
    let name = sure_name(names, column).filter(|name| !name.contains('='));
    let is_whole =
        |value: &str| value.parse::<i64>().is_ok_and(|number| number.to_string() == value);
    let values =
        Vec::from_iter(values.iter().map(|&it| if is_whole(it) { it.into() } else { yaml(it) }));
    let column = name.map_or((column + 1).to_string(), String::from);
    set(&format!("data.{key}.{column}=[{}]", values.join(", ")))
}

/// As in `--set 'data.features.ignore=[price, 7]'`. With no header, the names are positions.
pub(crate) fn set_columns(key: &str, names: &[&str], has_header: bool) -> String {
    let names = names.iter().map(|&name| if has_header { yaml(name) } else { name.into() });
    set(&format!("{key}=[{}]", Vec::from_iter(names).join(", ")))
}

pub(crate) fn set_text(key: &str, text: &str) -> String {
    set(&format!("{key}={}", yaml(text)))
}

/// Completes a sentence about the file.
pub(crate) fn choose(doubt: &str, first_rows: &str, readings: &[String]) -> String {
    format!("{doubt}. It starts with {first_rows}. Use {}", readings.join("; or "))
}

fn sure_name(names: &[String], column: usize) -> Option<&str> {
    let name = names.get(column)?.trim();
    let is_only = names.iter().filter(|other| other.trim() == name).count() == 1;
    (is_only && name.contains(char::is_alphabetic) && !name.contains(char::is_control))
        .then_some(name)
}

/// In quotes, unless YAML would read it as the same text without them.
fn yaml(text: &str) -> String {
    let is_word = text.starts_with(char::is_alphabetic)
        && !text.ends_with(' ')
        && text.chars().all(|c| c.is_alphanumeric() || " _-.".contains(c))
        && !["null", "true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word));
    if is_word { text.into() } else { serde_json::Value::from(text).to_string() }
}

fn set(assignment: &str) -> String {
    format!("--set {}", for_shell(assignment))
}

pub(crate) fn for_shell(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_alphanumeric() || "_-.=/".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', "'\\''")) }
}
