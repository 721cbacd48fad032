//! The usual names of columns.

use std::sync::LazyLock;

use foldhash::HashMap;

/// In the order of `data.columns`, and of a file with no header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    User,
    Item,
    Rating,
    Time,
    Title,
    Weight,
    Label,
}

impl Role {
    pub const ALL: [Self; 7] =
        [Self::User, Self::Item, Self::Rating, Self::Time, Self::Title, Self::Weight, Self::Label];

    pub fn name(self) -> &'static str {
        ["user", "item", "rating", "time", "title", "weight", "label"][self as usize]
    }
}

/// How surely a name stands for a role, the surest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    /// `customer id`, `sku`, `timestamp`
    Exact,
    /// `customer`, `date`
    Plain,
    /// `email`, `created at`
    Indirect,
    /// `product name`
    Name,
    /// `artist id`, `listener`. It counts only where no other name does, and if the values agree.
    Likely,
}

#[derive(Clone, Copy)]
pub(crate) struct Match {
    pub rank: Rank,
    /// `product`, in `product id`.
    pub noun: Option<&'static str>,
}

const USER_NOUNS: &str = "user customer cust client member visitor buyer shopper reviewer \
    subscriber kunde kunden benutzer nutzer cliente usuario utilisateur klant";
const ITEM_NOUNS: &str = "item product movie film book song track video game article lineitem \
    artikel produkt produit producto produto prodotto articulo artículo";
const LIKELY_USERS: &str = "account person listener player reader viewer student learner patient \
    patron household consumer purchaser rater voter follower profile session playlist steam author";
const LIKELY_ITEMS: &str = "artist album business venue place location poi restaurant hotel anime \
    manga show series episode recipe course news story post content listing offer beer wine joke \
    repo paper question goods good material variant media program";
const ID_WORDS: &str = "id no nr num number nummer code key ref uuid idx sku";
const NAME_WORDS: &str = "name title description bezeichnung";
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

/// Flags with these names say whether the interaction happened. The first three outrank the rest.
const LABELS: &str = "label target y click clicked purchase purchased buy bought converted conversion \
    watched viewed read played listened interacted interaction engaged relevant positive recommended \
    recommend accepted response outcome feedback ordered booked installed downloaded chosen selected \
    clk tap tapped";
/// A 0 in a count with one of these names says that it did not.
const EVENT_COUNTS: &str =
    "clicks views plays listens purchases visits playcount clickcount viewcount";
/// Flags with these names say that it was undone or unwanted.
const OBJECTIONS: &str = "return returned refund refunded cancel canceled cancelled cancellation \
    deleted removed dislike disliked hate skip skipped void voided rejected negative storniert";
/// Flags with these words in their names say how an interaction happened, and not whether.
const CIRCUMSTANCES: &str = "reorder reordered repeat first new verified gift promo promotion \
    coupon discounted sale free online offline mobile app web weekend holiday member premium prime \
    guest gender sex male female tax taxable shipping express marketing newsletter stock organic \
    sponsored featured shuffle incognito explicit helpful funny useful cool spoiler";
/// Numbers with these words in their names may be negative where nothing was returned.
const SIGNED: &str = "lat latitude lon lng long longitude x y z profit margin balance discount \
    adjustment rounding temp temperature delta diff change offset tz timezone delay score \
    sentiment polarity loudness position rank age year";
const EVENT_NOUNS: &str = "event action behavior behaviour interaction feedback activity verb \
    reaction outcome status transaction orderstatus paymentstatus financialstatus orderstate ereignis";
const AMOUNTS: &str =
    "amount total linetotal sales revenue price netamount totalamount netsales betrag";
const MEASURES: &str = "price cost total amount weight value age year month day hour week rank \
    position discount score rating percent length size lat lon latitude longitude offset";
/// Words in the names of times that are not those of the interaction.
const OTHER_TIMES: &str =
    "birth dob signup regist join since release publish expir launch founded first last";
const LATER_TIMES: &str =
    "updat modif ship deliver due end approv estimat cancel paid load ingest export";

static ID_NAMES: LazyLock<[HashMap<String, Match>; 2]> = LazyLock::new(|| {
    let users = [("uid accountid", Rank::Exact), (EMAIL_WORDS, Rank::Indirect)];
    let items = [(ITEM_CODES, Rank::Exact), ("title titel", Rank::Name)];
    [id_names(users, USER_NOUNS, LIKELY_USERS), id_names(items, ITEM_NOUNS, LIKELY_ITEMS)]
});

/// Lower case, less punctuation and a remark such as `(UTC)` or `:token`.
pub(crate) fn plain(name: &str) -> String {
    let name = name.trim_start_matches(['(', '[']).split(['(', '[', ':']).next().unwrap_or(name);
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(crate) fn recognize(role: Role, name: &str) -> Option<Match> {
    let name = &plain(name);
    let ranked = |lists: &[(&str, Rank)]| {
        let (_, rank) = lists.iter().find(|(words, _)| is_among(words, name))?;
        Some(Match { rank: *rank, noun: None })
    };
    match role {
        // That numbers the lines of orders, and not what is on them.
        Role::Item if ["lineitemid", "lineitemno", "lineitemnumber"].contains(&&**name) => None,
        Role::User | Role::Item => ID_NAMES[role as usize].get(name).copied(),
        Role::Rating => ranked(&[("rating", Rank::Exact), (RATINGS, Rank::Plain)]),
        Role::Time => ranked(&[
            (STAMPS, Rank::Exact),
            ("created createdat createdon createddate datecreated", Rank::Indirect),
        ])
        .or_else(|| is_time_of_event(name).then_some(Match { rank: Rank::Plain, noun: None })),
        Role::Title => title(name).map(|rank| Match { rank, noun: None }),
        Role::Weight | Role::Label => None,
    }
}

/// The columns with exactly this name, or else with the same letters.
pub(crate) fn called(names: &[String], wanted: &str) -> Vec<usize> {
    let having = |test: &dyn Fn(&str) -> bool| {
        Vec::from_iter((0..names.len()).filter(|&column| test(&names[column])))
    };
    let (exact, letters) = (having(&|name| name.trim() == wanted.trim()), plain(wanted));
    if exact.is_empty() && !letters.is_empty() {
        having(&|name| plain(name) == letters)
    } else {
        exact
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

/// As programs name the columns of a table that has no names: `0`, `V1`, `_c0`, `Unnamed: 0`.
pub(super) fn is_placeholder(name: &str) -> bool {
    let name = plain(name);
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    is_among("unnamed", stem)
        || stem.is_empty()
        || stem != name && is_among("v x c f col column field var", stem)
}

/// As data frames name their index.
pub(crate) fn is_index(name: &str) -> bool {
    ["", "unnamed", "index", "indexlevel0", "rowid", "rownames"].contains(&&*plain(name))
}

/// As in `business_id` or `artistID`.
pub(crate) fn is_id(name: &str) -> bool {
    let words = words_of(name);
    let is_id_word =
        |word: &String| is_among(ID_WORDS, word) || is_among("ids guid hash mbid", word);
    words.last().into_iter().chain(words.first()).any(is_id_word)
        || plain(name).ends_with("id") && !is_among("paid valid void grid android", &words.concat())
}

/// Whether the ids are those of orders or reviews, which are no items, and users only for want of any.
pub(super) fn is_of_event(name: &str) -> bool {
    let name = plain(name);
    "order invoice transaction review basket cart receipt event row line"
        .split(' ')
        .any(|it| name.starts_with(it))
}

pub(super) fn is_measure(name: &str) -> bool {
    !is_id(name) && (is_count(name) && !plain(name).contains("countr") || has_word(MEASURES, name))
}

/// As in `my_rating` or `review/overall`, but not `average rating`.
pub(super) fn may_be_rating(name: &str) -> bool {
    has_word("rating rate stars star score overall grade vote note", name)
        && !has_word("avg average mean count num number total id conversion tax exchange", name)
}

/// Whether no word of the name says that something else is scored, as `risk` does in `risk_score`.
pub(super) fn is_own_score(name: &str) -> bool {
    let known = "score overall rate grade vote note my your user customer review item product \
        movie book given value";
    words_of(name).iter().all(|word| is_among(known, word))
}

/// Whether the name leaves no doubt that numbers on a scale are ratings. `rate` may be a price.
pub(super) fn says_rating(name: &str) -> bool {
    has_word("rating stars star", name) || is_own_score(name) && has_word("score overall", name)
}

pub(super) fn is_rate(name: &str) -> bool {
    has_word("rate", name)
}

pub(super) fn is_circumstance(name: &str) -> bool {
    has_word(CIRCUMSTANCES, name) || is_among(CIRCUMSTANCES, plain(name).trim_start_matches("is"))
}

pub(super) fn is_signed(name: &str) -> bool {
    has_word(SIGNED, name)
}

/// How surely flags with this name say whether the interaction happened; less is surer.
pub(crate) fn label_rank(name: &str) -> Option<usize> {
    let rank = |name: &str| LABELS.split_whitespace().position(|it| it == name).map(|at| at.min(3));
    // Every word must say so: `click_label` is a label, and `verified_purchase` is none.
    let by_word = || flag_words(name).iter().map(|word| rank(word)).min().flatten();
    rank(&flag_words(name).concat()).or_else(by_word)
}

pub(super) fn is_event_count(name: &str) -> bool {
    is_among(EVENT_COUNTS, &plain(name))
}

/// As in `is_returned`, `Cancelled at` or `refund_date`.
pub(super) fn is_objection(name: &str) -> bool {
    let mut words = flag_words(name);
    words.retain(|word| !is_among("at on date time timestamp utc reason amount", word));
    is_among(OBJECTIONS, &words.concat())
}

/// As in `event`, `action_type` or `Order Status`.
pub(super) fn is_event(name: &str) -> bool {
    let name = plain(name);
    let stem = ["type", "name", "kind"].iter().find_map(|ending| name.strip_suffix(ending));
    is_among(EVENT_NOUNS, stem.unwrap_or(&name))
}

/// Whether the column sorts the rows into kinds, which may or may not be events.
pub(super) fn is_category(name: &str) -> bool {
    has_word("status statut estado stato state type kind label result", name)
}

pub(super) fn is_quantity(name: &str) -> bool {
    has_word("quantity qty units menge anzahl cantidad quantité quantite", name)
        && !has_word("stock inventory returned refunded fulfillable shipped", name)
}

pub(super) fn is_amount(name: &str) -> bool {
    is_among(AMOUNTS, &plain(name))
}

pub(super) fn speaks_of_time(name: &str) -> bool {
    let lowered = plain(name);
    !is_count(name.replace("times", "time").as_str())
        && (["date", "time", "stamp"].iter().any(|word| lowered.contains(word))
            || has_word("ts dt ds dat at when", name))
}

pub(super) fn is_other_time(name: &str) -> bool {
    OTHER_TIMES.split(' ').any(|word| plain(name).contains(word))
}

/// Whether the time is that of something after the interaction, such as its delivery.
pub(super) fn is_later_time(name: &str) -> bool {
    words_of(name).iter().any(|word| LATER_TIMES.split(' ').any(|start| word.starts_with(start)))
}

/// Without the `is` of `is_click`, or the `flag` of `return_flag`.
fn flag_words(name: &str) -> Vec<String> {
    let mut words = words_of(name);
    words.retain(|word| !is_among("is has was did flag", word));
    words
}

pub(crate) fn has_word(known: &str, name: &str) -> bool {
    words_of(name).iter().any(|word| is_among(known, word))
}

/// In lower case. A word ends at punctuation, and where a capital follows a small letter.
fn words_of(name: &str) -> Vec<String> {
    let letters = Vec::from_iter(name.chars());
    let is_joined = |a: &char, b: &char| {
        a.is_alphanumeric() && b.is_alphanumeric() && !(a.is_lowercase() && b.is_uppercase())
    };
    let words = letters.chunk_by(is_joined).filter(|word| word[0].is_alphanumeric());
    words.map(|word| String::from_iter(word).to_lowercase()).collect()
}

/// Every name for users, or for items: the `whole` ones, and each noun with a word such as `id`.
fn id_names(
    whole: [(&str, Rank); 2],
    nouns: &'static str,
    likely: &'static str,
) -> HashMap<String, Match> {
    let mut all = HashMap::default();
    for (names, rank) in whole {
        all.extend(names.split(' ').map(|name| (name.into(), Match { rank, noun: None })));
    }
    let endings = [
        ("", Rank::Plain),
        (ID_WORDS, Rank::Exact),
        (EMAIL_WORDS, Rank::Indirect),
        (NAME_WORDS, Rank::Name),
    ];
    for (nouns, least) in [(nouns, Rank::Exact), (likely, Rank::Likely)] {
        for (noun, (words, rank)) in nouns.split(' ').flat_map(|noun| endings.map(|it| (noun, it)))
        {
            for name in words.split(' ').flat_map(|word| [[noun, word], [word, noun]]) {
                all.entry(name.concat())
                    .or_insert(Match { rank: rank.max(least), noun: Some(noun) });
            }
        }
    }
    all
}

fn title(name: &str) -> Option<Rank> {
    let of_item = ID_NAMES[Role::Item as usize].get(name).filter(|found| found.noun.is_some());
    match of_item.map(|found| found.rank) {
        Some(Rank::Name) if name.ends_with("description") => Some(Rank::Name),
        Some(Rank::Name) => Some(Rank::Exact),
        Some(Rank::Plain) => Some(Rank::Indirect),
        _ if is_among("title titel", name) => Some(Rank::Plain),
        _ => is_among("description bezeichnung", name).then_some(Rank::Name),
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
