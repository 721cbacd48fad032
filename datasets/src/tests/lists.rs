//! A line for each user.

use super::*;

const LISTS: &str = "1 30 10 20\n2 10 40\n3\n4 50 10 50 60 20\n";
const EXPECTED: [&str; 3] = ["1: 30 10//20/", "2: 10//40/", "4: 50 10 60//20/"];

fn read(text: impl AsRef<[u8]>) -> Result<Dataset, DataError> {
    Sandbox::set("layout: lists").read(text)
}

#[test]
fn lists_are_read_in_their_order_with_any_separator() {
    let mut texts =
        Vec::from(["\t", ",", ", ", ";", "|", "::", "  "].map(|mark| LISTS.replace(' ', mark)));
    texts.push(format!("Exported today\nuser_id items\n{LISTS}"));
    texts.push("1\t30 10 20\r\n2\t10 40 \r\n4\t50 10 60\r\n4\t20".into());
    texts.push("1,30,10,20,\n2,10,40,,\n4,50,10,60,20\n".into());
    for text in texts {
        assert_eq!(splits(&read(&text).unwrap()), EXPECTED, "{text}");
    }
    let data = read(gzip(LISTS)).unwrap();
    assert!(data.has_order() && splits(&data) == EXPECTED);
    assert_says(&data, "a user, then that user's items\nThe latest item is held out for 3 users");
    assert_eq!(
        splits(&read("a,Green Tea Large,Red Wine\n").unwrap()),
        ["a: Green Tea Large//Red Wine/"]
    );
}

#[test]
fn what_is_not_lists_is_refused() {
    for (text, problem) in [
        ("1\t30,10,20\n2\t10,40\n", "the same separator"),
        ("user,item,rating\n1,2,5\n", "remove data.layout"),
        ("1,2,5\n1,3,4\n1,4,4\n", "remove data.layout"),
        ("{\"user\": 1, \"items\": [2, 3]}\n", "cannot be read as lists"),
        ("1\t2\t5\t881250949\n7\t3\t4\t891717742\n", "remove data.layout"),
        ("1\n2\n", "has no line with a user and an item"),
    ] {
        assert_refused(read(text), problem);
    }
}

#[test]
fn lists_that_are_read_as_rows_get_the_name_of_the_setting() {
    let tabbed = "1\t30 10 20\n2\t10 40\n4\t50 10 60 20\n";
    for text in [LISTS, tabbed, &format!("user item\n{LISTS}"), "a x y z\nb x\nc x y\n"] {
        for settings in ["seed: 0", "on_bad_row: skip", "columns: {user: 1, item: 2}"] {
            assert_refused(Sandbox::set(settings).read(text), "set data.layout: lists");
        }
    }
    for text in ["1 2 3 4 5\n2 3 4 5 6\n", "1 2\n2 3\n3 4 5\n"] {
        assert_refused(Sandbox::new().read(text), "set data.layout: lists");
    }
}

#[test]
fn lists_that_are_all_sorted_are_warned_of() {
    let text: String = (0..100).map(|user| format!("{user} 1 2 3 4\n")).collect();
    assert_says(&read(&text).unwrap(), "set data.order to none");
    let unordered = Sandbox::set("layout: lists, order: none").read(&text).unwrap();
    assert!(!unordered.has_order() && unordered.summary().warnings.is_empty());
}
