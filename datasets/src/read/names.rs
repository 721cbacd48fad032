//! The usual names of columns.

/// In the order of `data.columns`, and of a file with no header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    User,
    Item,
    Rating,
    Time,
    Title,
    Weight,
}

impl Role {
    pub const ALL: [Self; 6] =
        [Self::User, Self::Item, Self::Rating, Self::Time, Self::Title, Self::Weight];

    pub fn name(self) -> &'static str {
        ["user", "item", "rating", "time", "title", "weight"][self as usize]
    }
}

/// How surely a name stands for a role, the surest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// `customer id`, `sku`, `timestamp`
    Exact,
    /// `customer`, `date`
    Plain,
    /// `email`, `created at`
    Indirect,
    /// `product name`
    Label,
}

pub(super) struct Match {
    pub rank: Rank,
    /// `product`, in `product id`.
    pub noun: Option<&'static str>,
}

const USER_NOUNS: &str = "user customer cust client member visitor buyer shopper reviewer \
    subscriber kunde kunden benutzer nutzer cliente usuario utilisateur klant";
const ITEM_NOUNS: &str = "item product movie film book song track video game article lineitem \
    artikel produkt produit producto produto prodotto articulo artículo";
const ID_WORDS: &str = "id no nr num number nummer code key ref uuid idx sku";
const LABEL_WORDS: &str = "name title description bezeichnung";
const EMAIL_WORDS: &str = "email emailaddress mail";
const ITEM_CODES: &str = "iid sku variantsku asin parentasin isbn ean upc gtin stockcode";
const RATINGS: &str = "rating ratings score stars starrating reviewscore userrating bookrating \
    productrating itemrating movierating customerrating reviewrating overall bewertung";
const LIKES: &str = "like liked isliked islike thumbsup thumbup thumbs thumb votedup";
const COUNT_WORDS: &str = "count quantity qty plays clicks views listens purchases visits orders \
    units times freq amount minutes seconds hours duration playtime menge anzahl";
const STAMPS: &str = "timestamp ts datetime unixtime unixtimestamp unixreviewtime zeitstempel";
const TIME_WORDS: &str = "date time datetime timestamp datum fecha zeit uhrzeit at on";
const EVENTS: &str = "order ordered purchase purchased invoice event transaction sale review \
    rating rated view viewed watched click bestell kauf";

/// Lower case, less punctuation and a remark such as `(UTC)` or `:token`.
pub(super) fn plain(name: &str) -> String {
    let name = name.trim_start_matches(['(', '[']).split(['(', '[', ':']).next().unwrap_or(name);
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(super) fn recognize(role: Role, name: &str) -> Option<Match> {
    let name = &plain(name);
    let ranked = |lists: &[(&str, Rank)]| {
        let (_, rank) = lists.iter().find(|(words, _)| is_among(words, name))?;
        Some(Match { rank: *rank, noun: None })
    };
    match role {
        Role::User => ranked(&[("uid accountid", Rank::Exact), (EMAIL_WORDS, Rank::Indirect)])
            .or_else(|| with_noun(USER_NOUNS, name)),
        // That numbers the lines of orders, and not what is on them.
        Role::Item if ["lineitemid", "lineitemno", "lineitemnumber"].contains(&&**name) => None,
        Role::Item => ranked(&[(ITEM_CODES, Rank::Exact), ("title titel", Rank::Label)])
            .or_else(|| with_noun(ITEM_NOUNS, name)),
        Role::Rating => ranked(&[("rating", Rank::Exact), (RATINGS, Rank::Plain)]),
        Role::Time => ranked(&[
            (STAMPS, Rank::Exact),
            ("created createdat createdon createddate datecreated", Rank::Indirect),
        ])
        .or_else(|| is_time_of_event(name).then_some(Match { rank: Rank::Plain, noun: None })),
        Role::Title => title(name).map(|rank| Match { rank, noun: None }),
        Role::Weight => None,
    }
}

pub(super) fn is_like(name: &str) -> bool {
    is_among(LIKES, &plain(name))
}

pub(super) fn is_count(name: &str) -> bool {
    let name = plain(name);
    COUNT_WORDS.split_whitespace().any(|word| name.contains(word)) && !name.contains("review")
}

/// Programs call any number a `rating` or a `score`, but only ratings `stars`.
pub(super) fn is_surely_rating(name: &str) -> bool {
    let name = plain(name);
    is_among(RATINGS, &name) && !is_among("rating ratings score", &name)
}

fn with_noun(nouns: &'static str, name: &str) -> Option<Match> {
    nouns.split(' ').find_map(|noun| {
        let rank = match name.strip_prefix(noun).or_else(|| name.strip_suffix(noun))? {
            "" => Rank::Plain,
            rest if is_among(ID_WORDS, rest) => Rank::Exact,
            rest if is_among(EMAIL_WORDS, rest) => Rank::Indirect,
            rest if is_among(LABEL_WORDS, rest) => Rank::Label,
            _ => return None,
        };
        Some(Match { rank, noun: Some(noun) })
    })
}

fn title(name: &str) -> Option<Rank> {
    match with_noun(ITEM_NOUNS, name).map(|found| found.rank) {
        Some(Rank::Label) if name.ends_with("description") => Some(Rank::Label),
        Some(Rank::Label) => Some(Rank::Exact),
        Some(Rank::Plain) => Some(Rank::Indirect),
        _ if is_among("title titel", name) => Some(Rank::Plain),
        _ => is_among("description bezeichnung", name).then_some(Rank::Label),
    }
}

/// `date`, `order date`, `date of purchase`, `rated at`
fn is_time_of_event(name: &str) -> bool {
    let name = name.strip_suffix("utc").or(name.strip_suffix("ms")).unwrap_or(name);
    TIME_WORDS.split(' ').any(|word| {
        let after = || name.strip_prefix(word).map(|rest| rest.trim_start_matches("of"));
        let event = name.strip_suffix(word).or_else(after);
        event.is_some_and(|event| is_among(EVENTS, event) || event.is_empty() && word.len() > 2)
    })
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}
